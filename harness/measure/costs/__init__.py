"""What an op does at production sizes, from a dry run and ahead-of-time compilation."""

from kernelgauge.measure.costs.workloads import check_workloads

__all__ = ["check_workloads"]
