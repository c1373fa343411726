"""Run the compiler in a child process, because LLVM aborts on some kernels."""

import json
import os
import select
import signal
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

from kernelgauge.model.errors import Unsupported
from kernelgauge.model.pauses import own_work

# A tile that spills badly keeps ptxas busy for a minute or two.
COMPILE_LIMIT_S = 300
_MESSAGE_CHARS = 300


def describe(error: BaseException) -> str:
    """The innermost cause in one line: Triton's own messages start with a source listing."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error) or type(error).__name__
    return " ".join(str(text).split())[:_MESSAGE_CHARS]


def _answer(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return work()
    except (OSError, MemoryError):
        raise  # this machine's fault, not the kernel's
    except Exception as error:
        return {"error": describe(error)}


def in_child(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Run `work` in a child process and return its result, or one that has an "error".

    The child is forked, since a kernel may be a closure that a new interpreter could not import.
    """
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        ended, held = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # the child starts no torch work
            child = os.fork()
        if child == 0:
            try:
                signal.signal(signal.SIGABRT, signal.SIG_DFL)
                signal.signal(signal.SIGSEGV, signal.SIG_DFL)
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                os.write(output.fileno(), json.dumps(_answer(work)).encode())
            except BaseException as error:
                os.write(2, f"error: {error!r}\n".encode())
            finally:
                os._exit(0)
        os.close(held)
        try:
            with own_work(2 * COMPILE_LIMIT_S):
                finished = bool(select.select([ended], [], [], COMPILE_LIMIT_S)[0])
        finally:
            os.close(ended)
            os.kill(child, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        log.seek(0)
        text, complaint = output.read(), _first_error(log.read().decode(errors="replace"))
    if not finished:
        raise Unsupported(f"the compiler took more than {COMPILE_LIMIT_S} s")
    if text:
        answer: dict[str, Any] = json.loads(text)
        if "error" in answer and complaint:
            answer["error"] += f" ({complaint})"
        return answer
    if -status in (signal.SIGABRT, signal.SIGSEGV):
        return {"error": f"the compiler crashed ({complaint or signal.strsignal(-status)})"}
    raise Unsupported(f"the compiler stopped early ({complaint or f'status {status}'})")


def _first_error(log: str) -> str:
    lines = (line for line in log.splitlines() if "error" in line.lower() or "Assertion" in line)
    return next(lines, "").strip()[:_MESSAGE_CHARS]
