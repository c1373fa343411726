"""Make torch and Triton tell users' code that it runs on a named GPU, while it runs on a CPU."""
