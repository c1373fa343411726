"""Make dry runs in a process of their own, beside one that runs real cases.

A dry run leaves tensors with no data in the caches of the user's code, and native code crashes on
its made-up addresses.
"""

import importlib
import resource
from collections.abc import Callable, Iterator
from typing import Any, Final, TypeVar

from kernelgauge.model.op import Op, OpRef
from kernelgauge.workers import isolation, pool
from kernelgauge.workers.modules import load

Question = TypeVar("Question")
Answer = TypeVar("Answer")

_PATIENCE_S: Final = 600.0


def _serve(job: tuple[Any, Any, Any], emit: pool.Emit) -> None:
    work, op, question = job
    for answer in work(load(op) if isinstance(op, OpRef) else op, question):
        emit(answer)


def _serve_without_a_core_dump(job: tuple[Any, Any, Any], emit: pool.Emit) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _serve(job, emit)


def last_answer(
    work: Callable[[Op, Question], Iterator[Answer]], op: Op, ref: OpRef | None, question: Question
) -> Answer | isolation.Lost:
    """Run `work` in another process. It yields ever better answers, so a crash loses little."""
    start = pool.Start.like_this_process()
    if start is pool.Start.FORK:
        importlib.import_module("torch._dynamo")  # meta tensors need it, and it takes seconds
    elif ref is None:  # a new process could not find the op
        start = pool.Start.HERE
    answers: list[Any] = []
    with isolation.patience(2 * _PATIENCE_S):
        outcome = pool.run_one(
            _serve if start is pool.Start.HERE else _serve_without_a_core_dump,
            (work, ref if start is pool.Start.SERVER else op, question),
            start=start,
            stall_s=_PATIENCE_S,
            on_progress=lambda _, answer: answers.append(answer),
        )
    answers = [answer for answer in answers if not isinstance(answer, pool.Restarted)]
    if answers:
        return answers[-1]
    assert isinstance(outcome, isolation.Lost)
    return outcome
