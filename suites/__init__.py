"""The declarations of the bundled ops, one file for each."""
