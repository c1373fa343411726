"""Where the tests' inputs lie."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
FAULTS = ROOT / "tests/faults"
INPUTS = ROOT / "tests/inputs"
