"""Decide whether a result is right: the float64 oracle, and the allowance around it."""
