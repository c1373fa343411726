"""Surveys a launch that is too large to run: only addresses, masks and control are computed."""

from kernelgauge.engines.ttir.dry.surveyor import reach, survey

__all__ = ["reach", "survey"]
