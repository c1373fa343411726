"""The launch modes (emulated, native, dry and stubbed), and how one is entered and left."""
