"""The pieces of a run, and what each may take of a call. docs/first-gpu-run.md explains them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

from first_run.machine import ROOT
from first_run.records import BUNDLES, RESULT, Setting
from first_run.variants import Form, target_of

# The plainest kernels first, so that a fault of the harness shows before time is spent.
OPS: Final = (
    *("rms_norm", "linear", "attention", "cross_entropy", "adamw"),
    *("moe", "softmax", "layer_norm", "swiglu", "transformer_layer"),
    *("paged_attention", "fp8_linear"),
)
_AUTOTUNED: Final = ("linear", "attention", "moe", "transformer_layer", "fp8_linear")
TWINS: Final = tuple(file.stem for file in sorted(ROOT.glob("tests/inputs/hardware/*.py")))
STAGES: Final = (
    *("times", "values", "twins", "first", "do_bench"),
    *("tests", "suites", "bench", "kernel_speed"),
)
NEED_A_CARD: Final = ("times", "values", "twins", "do_bench", "kernel_speed")
INPUT: Final = "input.json"

# While several stages have pieces waiting, they get cores in this ratio. Each piece of `times` is a
# long chain of compilations, so all of those must start at once.
WEIGHTS: Final = {"times": 16, "values": 2, "do_bench": 2}

_TESTS_THAT_TIME: Final = ("bench", "measure", "plugin")  # folders of tests/
_NO_TESTS: Final = 5  # pytest's exit code, if all of a folder's are for the stand-in card
_SCRIPTS: Final = ROOT / "benchmarks"
Arguments = Sequence[str | Path]  # of `python`. A relative `Path` lies in the piece's own folder.


@dataclass(frozen=True)
class Piece:
    name: str  # It begins with its stage.
    arguments: Arguments
    rank: int = 0  # Lower ranks run first, and the first call is for rank 0.
    cores: int = 1
    share: float = 1.0  # of a call, that its untimed work may take at the first attempt
    alone_s: float = 0.0  # the time that it is expected to need with the machine to itself
    prepares: bool = True  # It has untimed work. If it is timed too, it waits for its turn.
    passing_codes: tuple[int, ...] = (0,)
    needs: str = ""  # the piece whose result it is given as `INPUT`

    @property
    def stage(self) -> str:
        return self.name.partition("-")[0]


class Plan:
    def __init__(self, setting: Setting, jobs: int, folder: Path) -> None:
        """The files that declare the forms of the ops are written to `folder`."""
        self._is_rehearsal, self._jobs, self._folder = setting.is_rehearsal, jobs, folder
        self._device = ["--device", "cuda" if setting.has_card else "cpu"]

    def pieces(self, names: Sequence[str]) -> Iterator[Piece]:
        """For those ops and twins."""
        ops = [name for name in names if name in OPS]
        yield Piece("do_bench-torch", self._script("bench_do_bench", "--torch"), alone_s=12)
        for op in ops:
            yield from self._of_the_first_call(op)
            yield from self._later(op)
            yield self._do_bench(op, is_in_first_call=op == ops[0])
        for twin in (name for name in names if name in TWINS):
            file = ROOT / "tests/inputs/hardware" / f"{twin}.py"
            yield Piece(f"twins-{twin}", self._script("card_twins", file), share=0.2)
        yield from self._tests()

    def _target(self, op: str, form: Form) -> str:
        return target_of(op, form, self._is_rehearsal, self._folder)

    def _script(self, name: str, *arguments: str | Path) -> Arguments:
        flags = ["--rehearse"] if self._is_rehearsal else []
        return [_SCRIPTS / f"{name}.py", *arguments, "--out", Path(RESULT), *flags]

    def _workers(self, wanted: int) -> list[str]:
        return ["--jobs", str(min(wanted, self._jobs))]

    def _check(self, target: str, *options: str) -> Arguments:
        files: Arguments = ["--json", Path(RESULT), "--bundles", Path(BUNDLES)]
        return ["-m", "kernelgauge", "check", target, *options, *self._device, *files]

    def _of_the_first_call(self, op: str) -> Iterator[Piece]:
        # More workers would fill the card with their contexts and their copies of the workload.
        workers, alone_s = (3, 18) if op in _AUTOTUNED else (2, 12)
        target = self._target(op, Form.FIRST_WORKLOAD)
        times = self._script("op_times", target, "--brief", *self._workers(workers))
        yield Piece(f"times-{op}", times, alone_s=alone_s)
        drawn = self._target(op, Form.DRAWN)
        yield Piece(f"values-{op}", self._script("card_values", target), share=0.3)
        brief = ["--dtype", "bfloat16", "--examples", "4", *self._workers(2)]
        yield Piece(f"first-{op}", self._check(drawn, *brief), share=0.35)

    def _later(self, op: str) -> Iterator[Piece]:
        whole = self._target(op, Form.WHOLE)
        brief = ["--dtype", "float32", "--examples", "4"] if self._is_rehearsal else []
        yield Piece(f"suites-{op}", self._check(whole, *brief, *self._workers(4)), rank=2, cores=4)
        bench = self._script("op_times", whole, *self._device, *self._workers(4))
        yield Piece(f"bench-{op}", bench, rank=3, cores=4, alone_s=100)
        speed = self._script("kernel_speed", whole, "--run", Path(INPUT))
        yield Piece(f"kernel_speed-{op}", speed, rank=3, needs=f"bench-{op}")

    def _do_bench(self, op: str, is_in_first_call: bool) -> Piece:
        arguments = self._script("bench_do_bench", self._target(op, Form.WHOLE))
        return Piece(f"do_bench-{op}", arguments, rank=0 if is_in_first_call else 4, alone_s=15)

    def _tests(self) -> Iterator[Piece]:
        """One piece for each folder. Files with no such test may import what the machine lacks."""
        marked: dict[str, list[Path]] = {}
        for file in sorted(ROOT.glob("tests/**/test_*.py")):
            if "mark.gpu" in file.read_text():
                folder = file.relative_to(ROOT / "tests").with_suffix("").parts[0]
                marked.setdefault(folder, []).append(file)
        pytest: Arguments = [
            *("-m", "pytest", "-m", "gpu and not stand_in", "-p", "no:cacheprovider", "-q"),
            *("--continue-on-collection-errors", "--junitxml", Path("result.xml")),
        ]
        if self._is_rehearsal:  # These tests run on the stand-in card anyway, so some are listed.
            marked, pytest = {"measure": marked["measure"]}, [*pytest, "--collect-only"]
        for folder, files in marked.items():
            piece = Piece(f"tests-{folder}", [*pytest, *files], 1, passing_codes=(0, _NO_TESTS))
            if folder in _TESTS_THAT_TIME:
                piece = replace(piece, alone_s=70, prepares=False)
            yield piece
