"""Run a user's command with hooks in each of its Python processes, for `capture` and `trace`."""

# This variable is set for the command, so that its pytest does not collect declarations: their
# calls are generated, and are not the command's own.
HOOKED = "KERNELGAUGE_HOOKED"

WHERE_IT_RUNS = "It must run in a Python that has kernelgauge, and inherit PYTHONPATH."
