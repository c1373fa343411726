"""`kg.kernelbench`: the op that a problem and a solution make."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelgauge.bridge.cuda.prebuilt import is_built_for_the_emulator
from kernelgauge.generate.make import Make
from kernelgauge.model.declare import op
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.op import Op
from kernelgauge.model.options import tol
from kernelgauge.tools.kernelbench.inputs import build_case
from kernelgauge.tools.kernelbench.problem import ProblemFile
from kernelgauge.tools.kernelbench.scaling import Scaling
from kernelgauge.workers.modules import import_file


def _has_native_code(module: ModuleType) -> bool:
    """Whether it has built an extension whose launches nobody sees."""
    modules = (value for value in vars(module).values() if isinstance(value, ModuleType))
    files = (Path(str(getattr(imported, "__file__", ""))) for imported in modules)
    built = any(file.suffix == ".so" and not is_built_for_the_emulator(file) for file in files)
    return built and "cpp_extension" in Path(str(module.__file__)).read_text(errors="replace")


def kernelbench(
    problem: str | os.PathLike[str], solution: str | os.PathLike[str], **op_options: Any
) -> Op:
    """Declare an op that checks a file's `ModelNew` against the `Model` of a KernelBench problem.

    `op_options` are those of `kg.op`.
    """
    for file in (problem, solution):
        if not Path(file).is_file():
            raise DeclarationError(f"no such file: {file}")
    source, module = ProblemFile(Path(problem).resolve()), import_file(Path(solution))
    if not hasattr(module, "ModelNew"):
        raise DeclarationError(f"{solution} is no KernelBench solution: it has no ModelNew")
    scaling = Scaling(source)
    # A solution often repeats the problem's sizes as globals of its own, which must follow.
    own = source.at({})
    repeated = [
        name
        for name, value in own.items()
        if type(value) in (int, tuple)
        and type(vars(module).get(name)) is type(value)
        and vars(module)[name] == value
    ]

    def builder(make: Make, /, **params: int) -> dict[str, Any]:
        names = source.at(scaling.sizes(params))
        sizes = {name: names[name] for name in repeated}
        vars(module).update(sizes)
        return build_case(make, names, module.ModelNew) | {"sizes": sizes}

    def kernel(model: Any, solution: Any, inputs: list[Any], sizes: dict[str, Any]) -> Any:
        vars(module).update(sizes)
        return solution(*inputs)

    options: dict[str, Any] = {
        "name": Path(solution).stem,
        "params": scaling.ranges(),
        "where": scaling.accepts,
        "dtypes": ["float32"],
        "workloads": [scaling.own],
        "headroom": 1,  # A solution is written for the problem's own sizes.
        "clobbers": ["model", "solution"],  # for the running statistics of a batch norm
        "tolerance": tol(precision="tf32", reason="Triton's default, which KernelBench accepts"),
        "must_launch": not _has_native_code(module),
    }
    return op(
        kernel=kernel, reference=lambda model, inputs, **_: model(*inputs), **options | op_options
    )(builder)
