"""`kernelgauge list`."""

from typing import Any

import typer

from kernelgauge.cli.common import console, errors
from kernelgauge.cli.options import Options, takes, with_defaults
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.op import dtype_name
from kernelgauge.model.options import Size


def _range(spec: Any) -> str:
    if isinstance(spec, Size):
        step = f" by {spec.multiple_of}" if spec.multiple_of > 1 else ""
        return f"{spec.low}..{spec.high}{step}"
    return "|".join(map(repr, spec)) if isinstance(spec, tuple) else repr(spec)


@takes("targets")
def command(given: Options) -> None:
    """Show the ops that the targets declare."""
    from kernelgauge.check.wording import shorten
    from kernelgauge.workers.modules import load
    from kernelgauge.workers.targets import find_ops

    refs, broken = find_ops(with_defaults(given).get("targets"))
    for ref in refs:
        op = load(ref)
        console.print(ref.label, style="bold", end="  ")
        console.print(shorten(f"{op.file}:{op.line}"), style="dim")
        facts = {
            "params": ", ".join(f"{name}={_range(spec)}" for name, spec in op.params.items()),
            "dtypes": ", ".join(map(dtype_name, op.dtypes)),
            "steps": op.steps if op.steps > 1 else "",
            "workloads": len(op.workloads),
            "baselines": ", ".join(op.baselines),
        }
        for label, fact in facts.items():
            if fact:
                console.print(f"  {label:<10} {fact}")
    for module in broken:
        errors.print(f"error: {shorten(module.message)}", style="red")
    raise typer.Exit(ExitCode.ERROR if broken else ExitCode.OK)
