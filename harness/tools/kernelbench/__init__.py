"""Check a KernelBench solution against its problem, with no declaration."""
