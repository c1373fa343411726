"""The launch modes (emulated, exact, native, dry and stubbed), and how one is entered and left."""

import kernelgauge.bridge.versions  # noqa: F401 (it refuses an unknown Triton with a clear error)
