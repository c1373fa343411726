"""The launch modes (emulated, exact, native, dry and stubbed), and how one is entered and left."""
