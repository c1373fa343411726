"""Run torch code in float64 without its knowing, and put chosen roundings back in."""
