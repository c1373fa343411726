"""Surveys of launches at full size, over buffers that have no data."""

from kernelgauge.engines.ptx.dry.surveyor import reach, survey

__all__ = ["reach", "survey"]
