"""Python's answers to the stand-in library. Each public method is named after one request."""
