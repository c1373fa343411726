"""Bind a launch's arguments with Triton's own binder, and find the kernel that they select."""

import copy
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction, compute_cache_key, create_function_from_signature

from kernelgauge.bridge.front_end import KernelCall, PointerMaker
from kernelgauge.bridge.triton.lowering import Lowered
from kernelgauge.bridge.triton.ttir_cache import lower_cached
from kernelgauge.engines.core.records import Argument, Grid
from kernelgauge.engines.ttir import Kernel
from kernelgauge.engines.ttir.engine import load
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.gpus import THREADS_PER_BLOCK, Gpu, GridLimits

_HOOK_TAKES_TARGET = "target" in inspect.signature(JITFunction._call_hook).parameters

Binder = Callable[..., tuple[dict[str, Any], list[tuple[Any, Any]], dict[str, Any]]]
ScalarMaker = Callable[[str, Any], Argument]
"""Takes Triton's name for a parameter's type, and the value that was passed."""


@dataclass(frozen=True)
class Specialization:
    lowered: Lowered
    types: tuple[Any, ...]  # Triton's name for each parameter's type; a tuple for a tuple
    options: Any
    name: str  # as a profiler would show it
    arguments: tuple[Any, Any]  # the signature and the constants of Triton's ASTSource
    fits: set[Gpu]  # the cards that all its variants are known to fit
    grid_limits: GridLimits
    is_gluon: bool

    @property
    def kernel(self) -> Kernel:
        if self.is_gluon:
            raise Unsupported(f"{self.name} is a Gluon kernel, which has no TTIR")
        return load(self.lowered.text, self.grid_limits)


@dataclass(frozen=True)
class _Binders:
    exact: Binder
    # This binder ignores divisibility by 16. That is only a hint to passes after TTIR, and with it
    # each integer argument would double the number of specialisations.
    coarse: Binder
    known: dict[Any, Specialization] = field(default_factory=dict)
    fits: dict[Any, set[Gpu]] = field(default_factory=dict)  # by the same keys; outlives `forget`
    cache_keys: dict[Any, str] = field(default_factory=dict)  # as Triton keeps for each launch


_binders: WeakKeyDictionary[Any, dict[str, _Binders]] = WeakKeyDictionary()


def target_of(gpu: Gpu) -> GPUTarget:
    backend, arch = ("hip", gpu.arch) if gpu.is_amd else ("cuda", gpu.capability)
    return GPUTarget(backend, arch, gpu.warp_size)


@cache
def backend_of(gpu: Gpu) -> Any:
    return make_backend(target_of(gpu))


def _binders_of(function: Any, gpu: Gpu) -> _Binders:
    by_target = _binders.setdefault(function, {})
    if gpu.arch not in by_target:
        coarse = [copy.copy(param) for param in function.params]
        for param in coarse:
            param.do_not_specialize_on_alignment = True
        by_target[gpu.arch] = _Binders(
            create_function_from_signature(function.signature, function.params, backend_of(gpu)),
            create_function_from_signature(function.signature, coarse, backend_of(gpu)),
        )
    return by_target[gpu.arch]


def bind_exactly(call: KernelCall, gpu: Gpu) -> tuple[dict[str, Any], list[tuple[Any, Any]], Any]:
    """The arguments by name, and the specialisation and options that a GPU would compile for."""
    return _binders_of(call.function, gpu).exact(*call.args, **call.kwargs)


def do_host_work(call: KernelCall, gpu: Gpu) -> None:
    """What Triton does on the host to launch a kernel that it has compiled."""
    binders = _binders_of(call.function, gpu)
    named, specialization, options = binders.exact(*call.args, **call.kwargs)
    compute_cache_key(binders.cache_keys, specialization, options)
    if callable(call.grid):
        call.grid(named)


def bind(call: KernelCall, gpu: Gpu) -> tuple[dict[str, Any], Specialization]:
    """The arguments by name, and their kernel. Raises what Triton raises on a GPU."""
    function = call.function
    for hook in function.pre_run_hooks:
        hook(*call.args, **call.kwargs)
    binders = _binders_of(function, gpu)
    named, specialization, options = binders.coarse(*call.args, **call.kwargs)
    # The key needs both parts. The text distinguishes 1, 1.0 and True, which compare equal, and the
    # values distinguish two functions of the same name.
    key = (tuple(specialization), f"{specialization}{options}")
    if key not in binders.known:
        fits = binders.fits.setdefault(key, set())
        binders.known[key] = _specialize(call, gpu, named, specialization, options, fits)
    for (name, _), (value, scope) in function.used_global_vals.items():
        if (now := scope.get(name, value)) != value:
            raise RuntimeError(
                f"the global {name} was {value} when {function.__name__} was compiled and is {now} "
                "now, which Triton refuses"
            )
    return named, binders.known[key]


def _specialize(
    call: KernelCall,
    gpu: Gpu,
    named: dict[str, Any],
    specialization: list[Any],
    extra: dict[str, Any],
    fits: set[Gpu],
) -> Specialization:
    function, backend = call.function, backend_of(gpu)
    # Fusion happens after TTIR, so the value is irrelevant, but Triton 3.9 warns if it is unset.
    kwargs = {"enable_fp_fusion": True, **with_assertions(call)}
    options, signature, constants, attributes = function._pack_args(
        backend, kwargs, named, specialization, extra
    )
    if options.num_warps * gpu.warp_size > THREADS_PER_BLOCK:
        raise OutOfResources(options.num_warps * gpu.warp_size, THREADS_PER_BLOCK, "threads")
    key = compute_cache_key({}, specialization, extra)
    target = [backend.target] if _HOOK_TAKES_TARGET else []
    event = [key, signature, *target, 0, constants, options]
    function._call_hook(knobs.runtime.jit_cache_hook, *event, [attributes], call.warmup)
    source = source_of(function, signature, constants)
    lowered = lower_cached(source, backend, options, gpu)
    function._call_hook(knobs.runtime.jit_post_compile_hook, *event, [attributes], call.warmup)
    name = function.repr(source).rpartition(".")[2]
    types = tuple(signature.values())
    limits = gpu.grid_limits(options.num_warps)
    arguments = signature, constants
    return Specialization(
        lowered, types, options, name, arguments, fits, limits, function.is_gluon()
    )


def source_of(function: Any, signature: Any, constants: Any, attributes: Any = None) -> Any:
    """The `ASTSource` of the function's own language."""
    if function.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource  # slow to import

        return GluonASTSource(function, signature, constants, attributes)
    return ASTSource(function, signature, constants, attributes)


def specializations() -> Iterator[tuple[Any, Specialization]]:
    """Every specialisation that this process has bound, each with its function."""
    for function, by_target in _binders.items():
        for binders in by_target.values():
            yield from ((function, known) for known in binders.known.values())


def forget(stale: Iterable[Specialization]) -> None:
    """Drop these specialisations, so that their next launches compile them again."""
    gone = set(map(id, stale))
    for binders in (binders for by_target in _binders.values() for binders in by_target.values()):
        for key in [key for key, known in binders.known.items() if id(known) in gone]:
            del binders.known[key]


def with_assertions(call: KernelCall) -> dict[str, Any]:
    """The keywords, with `device_assert` kept and none of the other effects of `debug`."""
    if call.kwargs.get("debug", call.function.debug) or knobs.runtime.debug:
        return {**call.kwargs, "debug": True}
    return {**call.kwargs, "debug": True, "sanitize_overflow": False}


def grid_of(grid: Any, named: dict[str, Any]) -> Grid:
    sizes = grid(named) if callable(grid) else grid
    x = operator.index(sizes[0])
    y = operator.index(sizes[1]) if len(sizes) > 1 else 1
    z = operator.index(sizes[2]) if len(sizes) > 2 else 1
    return x, y, z


def constants_of(function: Any, named: dict[str, Any]) -> dict[str, Any]:
    values = {param.name: named[param.name] for param in function.params if param.is_constexpr}
    return {name: getattr(value, "value", value) for name, value in values.items()}


def flatten(
    types: Iterable[Any],
    named: dict[str, Any],
    pointer: PointerMaker,
    scalar: ScalarMaker = lambda kind, value: value,
) -> list[Argument]:
    """One value for each parameter of the TTIR function."""
    flat: list[Argument] = []
    for (name, value), kind in zip(named.items(), types, strict=True):
        flat += _expand(name, kind, value, pointer, scalar)
    return flat


def _expand(
    name: str, kind: Any, value: Any, pointer: PointerMaker, scalar: ScalarMaker
) -> Iterator[Argument]:
    if isinstance(kind, tuple):
        for at, (inner, item) in enumerate(zip(kind, value, strict=True)):
            yield from _expand(f"{name}[{at}]", inner, item, pointer, scalar)
    elif kind.startswith("tensordesc"):
        extent = [*map(int, value.shape), *map(int, value.strides)]
        flags = [value.padding == "nan"]
        if hasattr(value, "round_f32_to_tf32"):  # not in Triton 3.6
            flags.append(value.round_f32_to_tf32)
        yield from (pointer(name, value.base), *extent, *flags, *extent)
    elif kind.startswith("*") and hasattr(value, "data_ptr"):
        yield pointer(name, value)
    elif kind != "constexpr":
        yield scalar(kind, value)
