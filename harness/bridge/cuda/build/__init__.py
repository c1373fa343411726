"""Build users' CUDA extensions for the emulator: host code against a stand-in runtime, and PTX."""
