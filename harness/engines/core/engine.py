"""What a launch mode may ask of an engine, and of the code that a front end hands over."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.engines.core.records import (
    Argument,
    Grid,
    LaunchOptions,
    LaunchStats,
    Reach,
    Resolver,
    Survey,
)
from kernelgauge.engines.core.sites import RoundingSite
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import SourceLine


class Code(Hashable, Protocol):
    """One compiled kernel. Launches of the same kernel get the same object."""

    @property
    def name(self) -> str: ...

    @property
    def lines(self) -> frozenset[SourceLine]: ...

    @property
    def writes(self) -> frozenset[int]:
        """The positions of the arguments that it may store through."""

    @property
    def data_lines(self) -> frozenset[SourceLine]:
        """The lines that compute floats or touch memory, as opposed to indices and addresses."""

    @property
    def makes_pointers(self) -> bool:
        """Whether it turns integers into pointers, as a kernel with a table of addresses does."""

    @property
    def outline(self) -> Hashable:
        """This is equal for two kernels that differ only in constants and tile sizes."""


CodeT = TypeVar("CodeT", bound=Code)


class Engine(ABC, Generic[CodeT]):
    """Runs launches on a CPU. Each method raises KernelFault, or Unsupported if it cannot tell.

    An engine that sets neither flag leaves the exact run and the dry run unsupported.
    """

    offers_exact_run = False  # it has `run_exactly`
    offers_dry_run = False  # it has `survey` and `reach`
    offers_observer = False  # it shows a program's values to `LaunchOptions.observer`

    @property
    def block_sizes(self) -> tuple[int, ...]:
        """The sizes of the launch that neither its code nor its grid nor its arguments have."""
        return ()

    @abstractmethod
    def run(
        self,
        code: CodeT,
        grid: Grid,
        args: Sequence[Argument],
        resolve: Resolver,
        options: LaunchOptions,
    ) -> LaunchStats:
        """Run every program, and say which checks were made."""

    def run_exactly(
        self,
        code: CodeT,
        grid: Grid,
        args: Sequence[Argument],
        resolve: Resolver,
        options: LaunchOptions,
        casts: BitCasts,
    ) -> frozenset[RoundingSite]:
        """Run in float64 on the buffers' shadows, and return the sites where the code rounds."""
        raise Unsupported(f"the engine that runs {code.name} has no exact run")

    def survey(
        self, code: CodeT, grid: Grid, args: Sequence[Argument], resolve: Resolver
    ) -> Survey:
        """What a launch would move and compute. Buffers need no data, and none is written."""
        raise Unsupported(f"the engine that runs {code.name} has no dry run")

    def reach(self, code: CodeT, grid: Grid, args: Sequence[Argument], resolve: Resolver) -> Reach:
        """A quicker survey, which finds only how near the launch comes to its limits."""
        raise Unsupported(f"the engine that runs {code.name} has no dry run")

    def follow_non_finite(
        self,
        code: CodeT,
        grid: Grid,
        args: Sequence[Argument],
        resolve: Resolver,
        options: LaunchOptions,
        near: float,
    ) -> bool:
        """Raise a fault at the operation that makes a NaN or an infinity which is then stored.

        Otherwise return whether the launch stores such a value that it loaded or has as a constant.
        The programs whose place is `near` run first, since a large launch may be cut short.
        """
        raise Unsupported(f"the engine that runs {code.name} does not follow NaN and infinity")


@contextlib.contextmanager
def failures_as_unsupported() -> Iterator[None]:
    """Turn an engine's own error into Unsupported, so that it is not blamed on the kernel."""
    try:
        yield
    except (KernelFault, Unsupported):
        raise
    except Exception as error:
        raise Unsupported(f"the emulator failed with {type(error).__name__}: {error}") from error
