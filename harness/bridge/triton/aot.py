"""Compile a launch ahead of time for a GPU that is not there.

What was read from the binary is kept in Triton's own disk cache.
"""

import contextlib
import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton._C import libtriton
from triton.runtime.cache import get_cache_manager, triton_key
from triton.runtime.jit import create_function_from_signature

from kernelgauge.bridge.targets import Build, CodeProfile, Resources, TargetKernel
from kernelgauge.bridge.triton.aot_binary import read_resources
from kernelgauge.bridge.triton.binary_cache import COMPLETE_KEY
from kernelgauge.bridge.triton.binding import backend_of, source_of, target_of
from kernelgauge.bridge.triton.child import in_child
from kernelgauge.bridge.triton.description import describe
from kernelgauge.bridge.triton.machine_code import read_profile
from kernelgauge.bridge.triton.ttir_cache import digest
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.gpus import TENSOR_MEMORY_COLUMNS, THREADS_PER_BLOCK, Gpu

_CACHE_FILE = "kernelgauge.json"
# An edit to one of these empties the cache.
_READERS = ("aot_binary.py", "ir_text.py", "machine_code.py", "../targets.py")


@dataclass(frozen=True, eq=False)
class BoundKernel(TargetKernel):
    target: Gpu
    source: Any
    options: Any

    @property
    def key(self) -> str:
        """Equal for two launches exactly when Triton would compile once for both."""
        return f"{self.source.hash()}-{self.options.hash()}"

    @property
    def blocks_per_program(self) -> int:
        return int(self.options.num_ctas)

    def build(self) -> Build:
        answer = read_compiled(self, read_resources)
        if "error" in answer:
            return Build(None, f"does not compile: {answer['error']}")
        return _check_fit(Resources(**answer), self.target)

    def profile(self) -> CodeProfile:
        answer = read_compiled(self, read_profile)
        if "error" in answer:
            raise Unsupported(f"its machine code could not be read: {answer['error']}")
        profile = CodeProfile(**answer)
        if profile.looped_accesses and not any(line for line, _ in profile.inside_loops):
            raise Unsupported("a loop has no source lines, as with TRITON_DISABLE_LINE_INFO")
        return profile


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
    return BoundKernel(target, source_of(function, signature, constants, attrs), options)


@functools.cache
def _compiler(target: Gpu) -> str:
    """A cache key for everything other than the kernel that the figures depend on.

    It avoids Triton's own key, which hashes the whole library.
    """
    library = triton.__version__, Path(libtriton.__file__).stat().st_size
    environment = sorted(libtriton.get_cache_invalidating_env_vars().items())
    readers = digest(*((Path(__file__).parent / name).read_bytes() for name in _READERS))
    return f"{library}{backend_of(target).hash()}{environment}{readers}"


def read_compiled(kernel: BoundKernel, read: Callable[[Any], Any]) -> dict[str, Any]:
    """The fields of the dataclass that `read` makes of the compiled kernel, or else an "error".

    Raises Unsupported if the compiler was stopped before it could give an answer.
    """
    cache = None
    if description := describe(kernel.source):
        key = digest(_compiler(kernel.target), kernel.key, description.code, read.__name__)
        cache = get_cache_manager(key)
        with contextlib.suppress(OSError, TypeError, ValueError):  # not there, or damaged
            return json.loads(Path(cache.get_file(_CACHE_FILE)).read_text())
    triton_key()  # takes half a second, so once here rather than in every child
    answer = in_child(lambda: dataclasses.asdict(read(_compile(kernel))))
    if cache and "error" not in answer:
        cache.put(json.dumps(answer), _CACHE_FILE, binary=False)
    return answer


def _check_fit(resources: Resources, target: Gpu) -> Build:
    for need, limit, what in (
        (resources.shared_memory, target.shared_per_block, "bytes of shared memory"),
        (resources.threads, THREADS_PER_BLOCK, "threads a block"),
        (resources.tensor_memory, TENSOR_MEMORY_COLUMNS, "columns of tensor memory"),
    ):
        if need > limit:
            return Build(resources, f"does not fit: it needs {need:,} {what}, of {limit:,}")
    return Build(resources)


def _compile(kernel: BoundKernel) -> Any:
    """In a child process, whose patches end with it."""
    setattr(*COMPLETE_KEY)
    return triton.compile(kernel.source, target_of(kernel.target), kernel.options.__dict__)
