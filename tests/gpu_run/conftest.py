import importlib.util
import sys
from pathlib import Path

# With benchmarks/ on `sys.path`, its scripts would hide other modules of their names.
_INIT = Path(__file__).parents[2] / "benchmarks/first_run/__init__.py"
_SPEC = importlib.util.spec_from_file_location("first_run", _INIT)
sys.modules.setdefault("first_run", importlib.util.module_from_spec(_SPEC))
