"""Find ops, and run work on them in processes that may crash or hang."""
