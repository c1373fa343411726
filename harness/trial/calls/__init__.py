"""Call the user's code: the reference, and the kernel as it is, in float64 or again."""
