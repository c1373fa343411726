"""Tell which ops a change cannot reach, by importing them before it and after it."""
