"""`check --watch`: check again, in warm workers, what each save reaches."""
