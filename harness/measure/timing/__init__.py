"""Times calls behind a small clock interface, so that all but `cuda` is tested without a GPU."""
