"""The parts of benchmarks/gpu_run.py, and what the scripts that it starts share with it."""
