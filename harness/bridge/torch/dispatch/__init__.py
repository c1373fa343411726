"""Torch's dispatcher, as far as the judge needs its private interfaces. Nothing imports Triton."""
