"""See inside the failing program of a launch: `repro --print` and `--pdb`."""
