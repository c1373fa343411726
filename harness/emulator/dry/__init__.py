"""Surveys a launch that is too large to run: only addresses, masks and control are computed."""

from kernelgauge.emulator.dry.surveyor import reach, survey

__all__ = ["reach", "survey"]
