"""Search for failures, isolate them, and store them as bundles."""
