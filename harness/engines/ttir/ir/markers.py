"""What `bridge.triton` adds to a kernel's IR, for facts that Triton's lowering would lose."""

from typing import Final

HINT_LINE: Final = "kernelgauge.hint_line"
"""An attribute, beside that of a hint: the line on which the hint was given."""

FOR_AMD: Final = "kernelgauge.for_amd"
"""An attribute of a module that is compiled for an AMD card. The parser gives it to each operation,
since a few of them compute something else there."""

MISALIGNED: Final = "kernelgauge misaligned: "
"""Begins the message of an assertion that a tensor descriptor is aligned."""

# External functions that return their operand, and say what the atomic does that it is passed to.
FLOAT_MAXIMUM: Final = "kernelgauge_float_maximum"
FLOAT_MINIMUM: Final = "kernelgauge_float_minimum"

# Operations that stand for the inline PTX which reads a special register.
MULTIPROCESSOR_ID: Final = "kernelgauge.smid"
CLOCK: Final = "kernelgauge.clock"
