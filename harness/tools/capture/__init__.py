"""Record the calls that a command makes of a kernel, and write a declaration from them."""

# Set for the command, so that its pytest does not run declarations, whose calls are made up.
CAPTURING = "KERNELGAUGE_CAPTURING"
