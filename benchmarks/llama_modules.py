"""`kg.assert_modules_match` on a Llama with Liger's kernels: as it is, and with planted faults.

    python benchmarks/llama_modules.py [--layers N] [--no-faults]

Each fault is planted in a copy of the installed Liger's source. It runs on a GPU if there is one,
and else in the emulator. Exits 1 on an alarm, or if a fault is missed or blamed on another module.
"""

import argparse
import contextlib
import importlib
import importlib.util
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from llama_model import batch, plain_llama, with_liger

import kernelgauge as kg


@dataclass(frozen=True)
class PlantedFault:
    name: str
    file: str  # in `liger_kernel.ops`
    kernel: str
    pattern: str
    replacement: str
    module: str  # the one that must be named
    is_backward: bool = False
    launched_from: str = ""  # another file, if that one launches the kernel


FAULTS = (
    PlantedFault(
        "RMSNorm forgets eps",
        "rms_norm",
        "_rms_norm_forward_kernel",
        r" \+ eps\)",
        ")",
        "model.layers.0.input_layernorm",
    ),
    PlantedFault(
        "RMSNorm's backward takes a mean over one column too few",
        "rms_norm",
        "_rms_norm_backward_kernel",
        r"1 / n_cols",
        "1 / (n_cols - 1)",
        "model.layers.0.input_layernorm",
        is_backward=True,
    ),
    PlantedFault(
        "SwiGLU's backward has a wrong derivative of the sigmoid",
        "swiglu",
        "_swiglu_backward_kernel",
        r"\(1 - sig_a\)",
        "sig_a",
        "model.layers.0.mlp",
        is_backward=True,
    ),
    PlantedFault(
        "RoPE's backward turns half of each key the wrong way",
        "rope",
        "_triton_rope",
        r"(k_tile_2 \* cos_row) -",
        r"\1 +",
        "model.layers.0.self_attn",
        is_backward=True,
    ),
    PlantedFault(
        "the fused loss counts one token too many",
        "cross_entropy",
        "liger_cross_entropy_kernel",
        r"( loss) / n_non_ignore",
        r"\1 / (n_non_ignore + 1)",
        "<root>",
        launched_from="fused_linear_cross_entropy",
    ),
)


@contextlib.contextmanager
def planted(fault: PlantedFault, folder: Path) -> Iterator[None]:
    """Liger launches the edited copy of the kernel in place of its own."""
    original = importlib.import_module(f"liger_kernel.ops.{fault.file}")
    text, count = re.subn(fault.pattern, fault.replacement, Path(original.__file__).read_text())
    if not count:
        raise SystemExit(f"this Liger has no {fault.pattern} in {original.__file__}")
    file = folder / f"faulty_{fault.file}_{FAULTS.index(fault)}.py"
    file.write_text(text)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    copy = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    caller = importlib.import_module(f"liger_kernel.ops.{fault.launched_from or fault.file}")
    with mock.patch.object(caller, fault.kernel, getattr(copy, fault.kernel)):
        yield


def outcome_of(model: torch.nn.Module, reference: torch.nn.Module) -> tuple[str, str]:
    """The verdict and its text."""
    start = time.process_time()
    try:
        verdict, text = "passed", str(kg.assert_modules_match(model, reference, **batch()))
    except AssertionError as error:
        verdict, text = "failed", str(error)
    except kg.Unsupported as error:
        verdict, text = "unchecked", str(error)
    print(f"  {verdict} in {time.process_time() - start:.1f} s of CPU")
    return verdict, text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--no-faults", action="store_true")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(kg.emulate())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(contextlib.chdir(folder))  # The bundles go there too.
        reference = plain_llama(options.layers)
        model = with_liger(reference)
        print("Liger as it is")
        verdict, text = outcome_of(model, reference)
        print(text)
        misses = int(verdict != "passed")
        for fault in () if options.no_faults else FAULTS:
            print(f"\n{fault.name}")
            with planted(fault, folder):
                verdict, text = outcome_of(model, reference)
            lines = text.splitlines()
            is_named = verdict == "failed" and text.startswith(f"{fault.module}: ")
            misses += int(not is_named or ("backward" in lines[0]) != fault.is_backward)
            print("\n".join(lines[:2]))
    print(f"\nMissed: {misses}")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
