"""The sources of rounding error that a right kernel may have, one to a file with its reason."""
