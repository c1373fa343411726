"""Trials at an op's `workloads`: their values, their dry runs and their size limits."""
