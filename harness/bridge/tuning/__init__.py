"""Triton's autotuner, taken over so that a launch mode picks each config."""

import kernelgauge.bridge.versions  # noqa: F401 (it refuses an unknown Triton with a clear error)
