"""Keep the transcendental functions of libdevice as calls in the PTX.

Inlined, each is a polynomial with tricks on the bits of a float, which no exact run can follow. So
a compiler is given a copy of its own libdevice in which those functions have other names.
"""

import string
from pathlib import Path
from typing import Final

from kernelgauge.engines.core.native import cache_folder, digest_of, made_once

_FUNCTIONS: Final = (
    *("exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p", "pow", "powi"),
    *("sin", "cos", "tan", "sinpi", "cospi", "sincos", "sincospi", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "lgamma", "tgamma", "cbrt", "rcbrt"),
    *("erf", "erfc", "erfcx", "erfinv", "erfcinv", "normcdf", "normcdfinv"),
)
_INTRINSICS: Final = ("exp", "exp10", "log", "log2", "log10", "pow", "sin", "cos", "tan", "sincos")
KEPT_AS_CALLS: Final = (
    *(f"__nv_{name}{suffix}" for name in _FUNCTIONS for suffix in ("", "f")),
    *(f"__nv_fast_{name}f" for name in _INTRINSICS),
    "__nv_frsqrt_rn",
)

_SIX_BIT_ALPHABET: Final = string.ascii_letters + string.digits + "._"


def _as_bitcode(name: str) -> str:
    """LLVM's bitcode stores a name as its length and its letters: six bits each, lowest first."""
    fields = [len(name), *map(_SIX_BIT_ALPHABET.index, name)]
    return "".join(format(field, "06b")[::-1] for field in fields)


def _renamed(bitcode: bytes) -> bytes:
    """A name may start at any bit. The new one is as long, so nothing else moves."""
    bits = format(int.from_bytes(bitcode, "little"), f"0{8 * len(bitcode)}b")[::-1]
    for name in KEPT_AS_CALLS:
        bits = bits.replace(_as_bitcode(name), _as_bitcode(name.replace("__nv_", "__kg_")))
    return int(bits[::-1], 2).to_bytes(len(bitcode), "little")


def renamed_copy(library: Path) -> Path:
    bitcode = library.read_bytes()
    path = cache_folder("cuda") / f"libdevice-{digest_of(bitcode, *KEPT_AS_CALLS)}.bc"
    return made_once(path, lambda draft: draft.write_bytes(_renamed(bitcode)))
