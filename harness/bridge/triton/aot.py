"""Compile a launch ahead of time for a GPU that is not there.

Each compilation runs in a child process, because LLVM aborts on some kernels, and what was read
from the binary is kept in Triton's own disk cache.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import select
import signal
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton._C import libtriton
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager, triton_key
from triton.runtime.jit import create_function_from_signature

from kernelgauge.bridge.triton import aot_binary
from kernelgauge.bridge.triton.aot_binary import Resources, read_resources
from kernelgauge.bridge.triton.binding import backend_of, target_of
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.gpus import THREADS_PER_BLOCK, Gpu

_CACHE_FILE = "kernelgauge.json"
# A tile that spills badly keeps ptxas busy for a minute or two.
COMPILE_LIMIT_S = 300
_TENSOR_MEMORY_COLUMNS = 512
_MESSAGE_CHARS = 300


@dataclass(frozen=True)
class Build:
    resources: Resources | None  # None if it does not compile
    problem: str = ""  # why it cannot run on the target, as a clause; empty if it can


@dataclass(frozen=True, eq=False)
class BoundKernel:
    """A kernel bound for one target. It holds no tensor."""

    target: Gpu
    source: Any
    options: Any

    @property
    def key(self) -> str:
        """Equal for two launches exactly when Triton would compile once for both."""
        return f"{self.source.hash()}-{self.options.hash()}"


@functools.cache
def _binder(function: Any, target: Gpu) -> Any:
    return create_function_from_signature(function.signature, function.params, backend_of(target))


def specialize(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], target: Gpu
) -> BoundKernel:
    """Bind the arguments as the target would, since alignment affects registers and widths."""
    kwargs = {"debug": function.debug, **kwargs}
    bound, kinds, rest = _binder(function, target)(*args, **kwargs)
    with warnings.catch_warnings():
        # Triton 3.9 announces a coming default once a process, which here is once a worker.
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
        options, signature, constants, attrs = function._pack_args(
            backend_of(target), kwargs, bound, kinds, rest
        )
    return BoundKernel(target, ASTSource(function, signature, constants, attrs), options)


@functools.cache
def _compiler(target: Gpu) -> str:
    """A cache key for everything other than the kernel that the figures depend on.

    It avoids Triton's own key, which hashes the whole library.
    """
    library = triton.__version__, Path(libtriton.__file__).stat().st_size
    environment = sorted(libtriton.get_cache_invalidating_env_vars().items())
    reader = hashlib.sha256(Path(aot_binary.__file__).read_bytes()).hexdigest()
    return f"{library}{backend_of(target).hash()}{environment}{reader}"


def build(kernel: BoundKernel) -> Build:
    """Raises Unsupported if the compiler was stopped before it could give an answer."""
    cache = get_cache_manager(
        hashlib.sha256(f"{_compiler(kernel.target)}{kernel.key}".encode()).hexdigest()
    )
    with contextlib.suppress(OSError, TypeError, ValueError):  # not there, or damaged
        stored = json.loads(Path(cache.get_file(_CACHE_FILE)).read_text())
        return _check_fit(Resources(**stored), kernel.target)
    triton_key()  # takes half a second, so once here rather than in every child
    answer = _in_child(lambda: _compile(kernel))
    if "error" in answer:
        return Build(None, f"does not compile: {answer['error']}")
    cache.put(json.dumps(answer), _CACHE_FILE, binary=False)
    return _check_fit(Resources(**answer), kernel.target)


def _check_fit(resources: Resources, target: Gpu) -> Build:
    for need, limit, what in (
        (resources.shared_memory, target.shared_per_block, "bytes of shared memory"),
        (resources.threads, THREADS_PER_BLOCK, "threads a block"),
        (resources.tensor_memory, _TENSOR_MEMORY_COLUMNS, "columns of tensor memory"),
    ):
        if need > limit:
            return Build(resources, f"does not fit: it needs {need:,} {what}, of {limit:,}")
    return Build(resources)


def _compile(kernel: BoundKernel) -> dict[str, Any]:
    try:
        compiled = triton.compile(kernel.source, target_of(kernel.target), kernel.options.__dict__)
    except (OSError, MemoryError):
        raise  # this machine's fault, not the kernel's
    except Exception as error:
        return {"error": describe(error)}
    return dataclasses.asdict(read_resources(compiled))


def describe(error: BaseException) -> str:
    """The innermost cause in one line: Triton's own messages start with a source listing."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error) or type(error).__name__
    return " ".join(str(text).split())[:_MESSAGE_CHARS]


def _in_child(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Run `work` in a child process and return its result.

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
                os.write(output.fileno(), json.dumps(work()).encode())
            except BaseException as error:
                os.write(2, f"error: {error!r}\n".encode())
            finally:
                os._exit(0)
        os.close(held)
        try:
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
