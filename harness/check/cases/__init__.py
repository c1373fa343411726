"""Which cases a search runs, how many, and in which process."""
