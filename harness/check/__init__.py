"""Search many cases for one that fails, shrink it, and sum up the results."""
