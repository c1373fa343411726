"""The Python half of the stand-in card."""
