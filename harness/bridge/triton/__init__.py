"""Triton's front end, binder, autotuner and compiler, through their private interfaces."""

from kernelgauge.bridge.triton import versions

# This comes before any module here imports a name that an unknown Triton may lack.
versions.require_known_triton()
