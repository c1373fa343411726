"""Run files and histories: their format, and reading and writing them."""
