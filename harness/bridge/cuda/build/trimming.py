"""Leave out of a preprocessed source those parts of torch's headers that it cannot be using.

Torch declares thousands of operators and a whole library of layers, and compilers spend most of
their time on them. Only what the code never names is left out, so the rest means what it meant.
If a trimmed source does not compile, the caller compiles the whole one.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from kernelgauge.bridge.cuda.build.preprocessed import Definition, Section, joined, without_bodies

_WORD: Final = re.compile(r"[A-Za-z_]\w*")
_LAYERS_USE: Final = (
    r"\b(nn|optim|serialize|python|nested|fft|special|datasets)\b"
    r"|\btorch\s*::\s*(data|save|load|pickle_\w+)\b"
)
# The headers of some parts of torch, each with the words without which no code reaches that part.
_OPTIONAL_PARTS: Final = {
    r"csrc/api/include/torch/(nn|optim|data[./]|serialize|python|nested|fft|special)": _LAYERS_USE,
    r"csrc/api/include/torch/jit\.h|csrc/jit/(api|ir|python|frontend/tracer)"
    r"|csrc/jit/runtime/(?!jit_exception)": rf"{_LAYERS_USE}|\bjit\b",
    r"csrc/api/include/torch/autograd\.h|csrc/autograd/custom_function"
    r"|csrc/dynamo/": rf"{_LAYERS_USE}|\b(jit|autograd|dynamo)\b",
    r"/pybind11/|csrc/(?!Export)[A-Z]\w+\.h|csrc/autograd/python_|csrc/utils/(object_ptr|pybind"
    r"|python_(?!stub)|tensor_|torch_dispatch_mode)": rf"{_LAYERS_USE}|\b(py\b|pybind11|Py|THP)",
}
# The standard library calls these methods of whatever it is given.
_STANDARD_METHODS: Final = frozenset({"size", "data", "min", "max"})

_TENSOR_METHOD: Final = re.compile(
    r"^inline [^\n(]*\bTensor::(\w+)\(.*\{\n.*at::_ops::.*\n\}", re.MULTILINE
)
_MEMBER_USE: Final = re.compile(r"(?:\.|->|Tensor::)\s*(\w+)")
_PLAIN_CALL: Final = re.compile(r"(?:\breturn|[=(,{;?!])\s*(\w+)\(")
_QUALIFIED_USE: Final = re.compile(r"(?:at|torch|symint)::(?=(\w+))")
_NATIVE_USE: Final = re.compile(r"native::(\w+)")
_OPERATOR_USE: Final = re.compile(r"_ops::(\w+)")
_FUNCTION_NAME: Final = re.compile(r" (\w+)[( ]")
_INLINE_NAME: Final = re.compile(r" (\w+)\(.*\{\n")
_STRUCT_NAME: Final = re.compile(r"^struct \S+ (\w+) \{", re.MULTILINE)
_MAY_RUN_ON_DEVICE: Final = re.compile(r"\b(device|global)\)\)|\b(constexpr|consteval|auto)\b")


def _unused_operator_files(texts: dict[str, str], torch_text: str, words: set[str]) -> set[str]:
    """`texts` has each header of `ATen/ops/`, and `torch_text` the rest of torch's."""
    called = {*words, *_QUALIFIED_USE.findall(torch_text), *_PLAIN_CALL.findall(torch_text)}
    native = set(_NATIVE_USE.findall(torch_text))
    if "native" in words:
        native |= words
    unused = set()
    for file, text in texts.items():
        if file.endswith("_native.h"):
            if native.isdisjoint(_FUNCTION_NAME.findall(text)):
                unused |= {file, file.replace("_native.h", "_meta.h")}
        elif "_ops::" in text and called.isdisjoint(_INLINE_NAME.findall(text)):
            unused.add(file)
    kept = [torch_text, *(text for file, text in texts.items() if file not in unused)]
    operators = set(_OPERATOR_USE.findall("".join(kept)))
    if "_ops" in words:
        operators |= words
    for file, text in texts.items():
        if file.endswith("_ops.h") and operators.isdisjoint(_STRUCT_NAME.findall(text)):
            unused.add(file)
    return unused


def _without_unused_methods(text: str, used: set[str]) -> str:
    """Each method of `Tensor` that is defined needs the declaration of its operator."""
    return _TENSOR_METHOD.sub(lambda method: method[0] if method[1] in used else "\n\n", text)


def trimmed(sections: Sequence[Section], torch_include: str, users_text: str) -> list[Section]:
    words = set(_WORD.findall(users_text))
    texts: dict[str, str] = defaultdict(str)
    for section in sections:
        if section.file.startswith(torch_include):
            texts[section.file] += section.text
    unused: set[str] = set()
    for headers, use in _OPTIONAL_PARTS.items():
        if not re.search(use, users_text):
            unused.update(filter(re.compile(headers).search, texts))
    operators = {file: text for file, text in texts.items() if "/ATen/ops/" in file}
    torch_text = "".join(texts[file] for file in texts.keys() - operators.keys() - unused)
    torch_text = _TENSOR_METHOD.sub("", torch_text)

    used = {*words, *_STANDARD_METHODS}
    used.update(_MEMBER_USE.findall(torch_text), _PLAIN_CALL.findall(torch_text))
    kept = []
    for section in sections:
        if section.file.endswith("/TensorBody.h"):
            section = section._replace(text=_without_unused_methods(section.text, used))
            torch_text += section.text
        kept.append(section)
    unused |= _unused_operator_files(operators, torch_text, words)
    return [section for section in kept if section.file not in unused]


def _is_for_the_host_alone(function: Definition) -> bool:
    """A template is kept, since it may call a lambda of the user's that names a kernel."""
    return not function.in_template and not _MAY_RUN_ON_DEVICE.search(function.head)


def for_the_device(sections: Sequence[Section], torch_include: str) -> str:
    """The text for the pass that makes PTX, which needs no body of torch's host functions."""

    def is_torchs_host_header(section: Section) -> bool:
        return section.file.startswith(torch_include) and section.file.endswith(".h")

    pieces = []
    for is_torchs, run in itertools.groupby(sections, is_torchs_host_header):
        text = joined(list(run))
        pieces.append(without_bodies(text, _is_for_the_host_alone) if is_torchs else text)
    return "".join(pieces)
