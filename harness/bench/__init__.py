"""Verify an op at its workloads, count its costs and time it."""
