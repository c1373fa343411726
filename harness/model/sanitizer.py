"""How `compute-sanitizer` is run, by `--sanitize` and by an exported script."""

from typing import Final

MEMORY_TOOL: Final = "memcheck"
# Every check finds memory that nobody wrote, so `initcheck` would add nothing.
TOOLS: Final = (MEMORY_TOOL, "racecheck", "synccheck")
REPORTED: Final = 86  # the exit code for a run that ended well and had reports
# Without torch's cache each tensor is an allocation of its own, whose ends the tool knows.
ENVIRONMENT: Final = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
# Allocations may lie back to back, and an overrun into the next one would count as valid.
_PADDING_BYTES: Final = 256 << 10
_OWN_OPTIONS: Final = {
    MEMORY_TOOL: f"--print-limit 20 --report-api-errors no --padding {_PADDING_BYTES}",
    # With a limit, reports in Triton's code could use it up before one of the user's.
    "racecheck": "--print-limit 0 --racecheck-detect-level error",
    "synccheck": "--print-limit 20",
}


def options_for(tool: str) -> list[str]:
    return ["--tool", tool, "--error-exitcode", str(REPORTED), *_OWN_OPTIONS[tool].split()]
