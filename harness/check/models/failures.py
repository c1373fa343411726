"""Word the failure of a piece, and write its bundle."""

import contextlib
import sys
from collections.abc import Iterator
from numbers import Number
from types import MethodType
from typing import Any

from torch import nn

from kernelgauge.check.models.excerpts import Excerpt
from kernelgauge.check.models.patches import by_its_function
from kernelgauge.check.models.pieces import ModelPair, Piece, twin_of
from kernelgauge.check.models.recording import ModuleCall
from kernelgauge.check.models.report import ROOT
from kernelgauge.check.models.state import CALL, WEIGHTS, State, changed_state, install
from kernelgauge.check.wording import failure_lines
from kernelgauge.repro.calls.judging import CallVerdict
from kernelgauge.repro.calls.real_call import RealCall
from kernelgauge.repro.calls.saving import save_failure
from kernelgauge.trial.obligations import listed


def heading(call: ModuleCall) -> str:
    return f"{call.path or ROOT}: {call.module._get_name()}"


def reason_for_unpaired(models: ModelPair, call: ModuleCall) -> str:
    if call.unpaired_since:
        return call.unpaired_since
    if call.path in models.twin.at:
        return "the reference does not call it there"
    return "the reference has no such module"


def _call_number(call: ModuleCall) -> int:
    root = call
    while root.parent is not None:
        root = root.parent
    same = [other for other in (*root.descendants(), root) if other.module is call.module]
    return same.index(call) + 1 if len(same) > 1 else 0


def context_of(models: ModelPair, piece: Piece) -> tuple[str, ...]:
    """Lines that say what was judged, and how the two modules are seen to differ."""
    call, twin = piece.call, twin_of(piece.call)
    number = _call_number(call)
    which = f"call {number} of " if number else ""
    lines = [f"{which}the module {call.path or ROOT}, on the reference's inputs"]
    if piece.cut:
        example = piece.relative(piece.cut[0].path)
        lines.append(
            f"its own code, since its children are right: {example}() stands for what that child "
            f"returns, and {example}(x) for its argument x"
        )
    reasons = {piece.relative(inner.path): inner for inner in piece.uncut if not inner.counterpart}
    for path, inner in list(reasons.items())[:3]:
        lines.append(f"{path} is judged within it, since {reason_for_unpaired(models, inner)}")
    if len(reasons) > 3:
        lines.append(f"and so are {listed(list(reasons)[3:])}")
    if names := models.links.differing(piece.twin_tensors):
        names = list(map(piece.relative, names))
        lines.append(f"other values than the reference's in {listed(names)}")
    ours, theirs = models.model.states[call.module], models.twin.states[twin.module]
    for name, value in ours.items():
        other = theirs.get(name)
        if isinstance(value, Number) and isinstance(other, Number) and value != other:
            lines.append(f"{name}={value!r}, where the reference has {other!r}")
    return tuple(lines)


def _storable(state: State) -> State:
    return changed_state(state, by_its_function) | {"_modules": state["_modules"]}


@contextlib.contextmanager
def _ready_to_be_stored(models: ModelPair) -> Iterator[None]:
    """The bundle takes the modules with no weights, since the piece has those that it uses.

    It also takes each class by its name, which a patch may have given to another class.
    """
    displaced: list[tuple[Any, str, Any]] = []
    for tree in (models.model, models.twin):
        for module, state in tree.states.items():
            install(module, _storable(state | {name: {} for name in WEIGHTS} | {CALL: None}))
            kind: type[nn.Module] = type(module)
            home = sys.modules.get(kind.__module__)
            if (held := getattr(home, kind.__qualname__, kind)) is not kind:
                displaced.append((home, kind.__qualname__, held))
                setattr(home, kind.__qualname__, kind)
    try:
        yield
    finally:
        for home, name, held in reversed(displaced):
            setattr(home, name, held)


def error_of(models: ModelPair, call: RealCall, verdict: CallVerdict, first_line: str) -> Exception:
    """The models cannot run after this, until they are loaded or restored."""
    for side in (call.declared.kernel, call.declared.reference):
        assert isinstance(side, MethodType) and isinstance(side.__self__, Excerpt)
        for _, state in side.__self__.states:
            state.update(_storable(state))
    with _ready_to_be_stored(models):
        failure = save_failure(call, verdict)
    error = AssertionError("\n".join([first_line, *failure_lines(failure)]))
    error.__cause__ = verdict.trial.kernel.error
    return error
