"""The phases of a search, in one module for each subject. `check.search` gives their order."""
