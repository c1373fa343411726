"""Triton's front end: it intercepts launches, binds them, and compiles them to TTIR and beyond."""

import kernelgauge.bridge.versions  # noqa: F401 (it refuses an unknown Triton with a clear error)
