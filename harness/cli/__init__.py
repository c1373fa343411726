"""The `kernelgauge` command."""

import io
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

import kernelgauge
from kernelgauge.cli.common import console, errors
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.workers.devices import visible_cards_restored

COMMANDS = (
    *("capture", "check", "trace", "repro", "mutate", "bisect", "bench", "compare", "report"),
    *("run", "list", "accept", "export"),
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _name in COMMANDS:
    _module = import_module(f"{__name__}.{_name}")
    app.command(_name, cls=getattr(_module, "COMMAND_CLASS", None))(_module.command)


def _show_version(asked: bool) -> None:
    if asked:
        console.print(f"kernelgauge {kernelgauge.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Check, benchmark and reproduce GPU kernels, with or without a GPU.

    Exit codes: 0 all is well; 1 findings or regressions; 2 wrong usage or a faulty declaration;
    3 something could not be checked.
    """
    context.with_resource(visible_cards_restored())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    try:
        app(prog_name="kernelgauge")
    except (UsageError, OSError) as error:
        if os.environ.get("KERNELGAUGE_TRACEBACK"):
            raise
        errors.print(f"error: {error}", style="red")
        raise SystemExit(ExitCode.ERROR) from None
