"""What the oracle needs to know of torch's operators, which only private attributes tell."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

# Torch's own operators, as opposed to a library's. They have real kernels for the CPU.
TORCH_NAMESPACES = frozenset(
    {"aten", "prim", "prims", "inductor", "symm_mem", "_native", "c10d", "_c10d_functional"}
    | {"rngprims", "profiler", "quantized", "debugprims", "streams"}
)


@dataclass(frozen=True, eq=False)
class Operator:
    name: str  # with no namespace, overload, in-place underscore or `_foreach_`
    is_view: bool  # changes no value: it makes a view, or alters one in place
    is_random: bool
    composite: Callable[..., Any] | None  # runs it as the operators that it is defined by
    written: tuple[tuple[int, str], ...]  # the position and name of each argument it writes to


@cache
def operator(func: Any) -> Operator:
    name = func.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
    arguments = enumerate(func._schema.arguments)
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    composite = torch._C._dispatch_has_kernel(
        func.name()
    ) and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)
    return Operator(
        name=name,
        is_view=func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view",
        composite=partial(func._op_dk, key) if composite else None,
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
        written=tuple(
            (at, a.name) for at, a in arguments if a.alias_info and a.alias_info.is_write
        ),
    )


def flat(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among an op's arguments or results, which nest in lists only."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += flat(value)
    return found


def is_custom(func: Any) -> bool:
    return func.namespace not in TORCH_NAMESPACES


def has_python_body(func: Any, keys: tuple[str, ...] = ("CUDA",)) -> bool:
    entry = func.name().replace("::", "/")
    return any(
        f"{entry}/{key}" in torch.library._impls for key in (*keys, "CompositeExplicitAutograd")
    )


def run_body(func: Any, args: Sequence[Any], kwargs: dict[str, Any], device: str = "cpu") -> Any:
    """Call a custom operator's kernel for `device`, so that an active mode sees what that does."""
    key = getattr(torch._C.DispatchKey, device.upper())
    return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


@cache
def decomposition(func: Any) -> Callable[..., Any] | None:
    """Torch's decomposition of `func` into simpler operators, or None if it has none."""
    from torch._decomp import decomposition_table

    if func.namespace == "prims":  # decompositions bottom out in these
        return getattr(func, "impl_aten", None)
    return decomposition_table.get(func)


def is_operator(value: Any) -> bool:
    """Whether `value` is an operator of `torch.ops`, or a library's definition of one."""
    kinds = (torch._ops.OpOverloadPacket, torch._ops.OpOverload, torch._ops._OpNamespace)
    return isinstance(value, (*kinds, torch._ops._Ops, torch.library.CustomOpDef))


def custom_definition(value: Any) -> object | None:
    """The name of one of torch's own operators, or the functions that define a `custom_op`.

    None for any other, whose code the dispatcher alone knows.
    """
    if isinstance(value, torch._ops._Ops | torch._ops._OpNamespace):
        return None
    name = (
        getattr(value, "_qualname", None) if isinstance(value, torch.library.CustomOpDef) else None
    )
    name = name or getattr(value, "overloadpacket", value)._qualified_op_name
    if name.partition("::")[0] in TORCH_NAMESPACES:
        return str(name)
    if (definition := torch._library.custom_ops.OPDEFS.get(name)) is None:
        return None
    held = vars(definition).items()
    return [item for item in held if item[0].endswith(("_fn", "_fns", "_schema", "_dtype"))]
