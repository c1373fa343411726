"""The commands that work on a whole library or its history, built on `check` and `bench`."""
