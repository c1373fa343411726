"""Tell which ops a change cannot reach, by importing and trying them before it and after it."""
