"""Record the calls that a command makes of a kernel, and write a declaration from them."""

# This variable is set for the command, so that its pytest does not collect declarations: their
# calls are generated, and must not be recorded.
CAPTURING = "KERNELGAUGE_CAPTURING"
