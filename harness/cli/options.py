"""The options that several commands share, each defined once.

A command names those that it takes with `@takes(...)`, and receives the ones that the user gave as
a dict. `with_defaults` then fills that in from pyproject.toml.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Final

import typer

from kernelgauge.model.gpus import DEFAULT_GPU, GPUS, TARGETS
from kernelgauge.model.project import project_defaults
from kernelgauge.workers.devices import hide_cards

Options = dict[str, Any]  # by the option's name, with underscores; an unset option has no key
Command = Callable[..., None]


def _option(kind: Any, *flags: str, **settings: Any) -> Any:
    return Annotated[kind | None, typer.Option(*flags, **settings)]


_DEFINITIONS: Final[dict[str, Any]] = {
    "targets": Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TARGET]...",
            help="A file, a folder, a module, FILE::op or a bundled op. None: the bundled suites.",
            show_default=False,
        ),
    ],
    "device": _option(
        str, metavar="auto|cpu|cuda", help="Where kernels run. auto: a GPU if there is one."
    ),
    "examples": _option(
        int, min=1, metavar="N", help="Cases for each op and dtype. Default: 54 to 200, by cost."
    ),
    "seed": _option(
        int,
        metavar="N",
        help="The same seed gives the same cases. Default: 0, and for `run` a new one.",
    ),
    "dtype": _option(list[str], metavar="DTYPE", help="Only this dtype. May be repeated."),
    "time_budget": _option(
        float, min=0, metavar="SECONDS", help="Stop searching after about this long, in all."
    ),
    "jobs": _option(int, "--jobs", "-j", min=1, help="Worker processes. Default: one per core."),
    "shard": _option(str, metavar="I/N", help="Only the I-th of N parts of the ops, from 1."),
    "json": _option(Path, metavar="FILE", help="Write the results as JSON."),
    "junit": _option(Path, metavar="FILE", help="Write the results as JUnit XML."),
    "allow_unchecked": _option(
        bool, "--allow-unchecked", help="Exit 0, not 3, if something could not be checked."
    ),
    "gpu": _option(
        str, metavar="|".join(GPUS), help=f"The GPU to emulate on a CPU. Default: {DEFAULT_GPU}."
    ),
    "timeout": _option(
        float, min=1, metavar="SECONDS", help="A longer call counts as a hang. Default: 120."
    ),
    "bundles": _option(
        Path,
        metavar="DIR",
        help="Where failing cases go. Default: .kernelgauge/bundles, and for `run` OUT/bundles.",
    ),
    "changed": _option(
        str, metavar="REV", help="Skip the ops that the change since REV cannot reach."
    ),
    "memory_cap": _option(
        float,
        min=0,
        max=1 << 20,
        metavar="GIB",
        help="The most memory for judging a workload or a dump. Larger ones are sliced.",
    ),
    "sanitize": _option(bool, "--sanitize", help="Also run a few cases under compute-sanitizer."),
    "strict": _option(bool, "--strict", help="Make each warning a finding."),
    "ray": _option(
        str, metavar="ADDRESS", help="Run on a Ray cluster. `local` starts one on this machine."
    ),
    "workload": _option(
        list[str],
        metavar="PARAMS",
        help="Only workloads with these params, such as rows=16384. May be repeated.",
    ),
    "arch": _option(
        list[str],
        metavar="NAME",
        help=f"Compile only for {', '.join(TARGETS)} or none. May be repeated.",
    ),
    "processes": _option(int, min=1, help="Processes in which each time is measured. Default: 5."),
}

# `run` takes both groups, so an option that is added to either reaches it too.
CHECK_OPTIONS: Final = (
    *("targets", "device", "examples", "seed", "dtype", "time_budget", "jobs", "shard", "json"),
    *("junit", "allow_unchecked", "gpu", "timeout", "bundles", "changed", "memory_cap"),
    *("sanitize", "strict", "ray"),
)
BENCH_OPTIONS: Final = (
    *("targets", "device", "dtype", "workload", "arch", "processes", "shard", "jobs", "changed"),
    *("memory_cap", "ray"),
)


def takes(*names: str) -> Callable[[Command], Command]:
    """Give a command these shared options. In its help, they stand where its `given` does."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    shared = {
        name: inspect.Parameter(name, keyword, default=None, annotation=_DEFINITIONS[name])
        for name in names
    }

    def decorate(command: Command) -> Command:
        parameters: list[inspect.Parameter] = []
        for own in inspect.signature(command, eval_str=True).parameters.values():
            parameters += shared.values() if own.name == "given" else [own.replace(kind=keyword)]

        @functools.wraps(command)
        def with_options(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in shared}
            given = {name: value for name, value in values.items() if value not in (None, [])}
            command(given=given, **arguments)

        # Typer reads a command's options from its signature and its annotations.
        vars(with_options)["__signature__"] = inspect.Signature(parameters)
        with_options.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_options

    return decorate


def with_defaults(given: Options) -> Options:
    """The options that were given, over those in pyproject.toml.

    `--device cpu` takes effect here: from now on, users' modules are imported as with no GPU.
    """
    options = project_defaults(Path.cwd()) | given
    if options.get("device") == "cpu":
        hide_cards()
    return options
