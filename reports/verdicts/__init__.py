"""Decide what got worse, between two runs or over a history."""
