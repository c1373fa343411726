"""Triton's front end, binder, autotuner and compiler, through their private interfaces."""
