"""The exceptions that cross layers."""

import opcode
import re
import sys
import traceback

from kernelgauge.model.findings import Finding, Kind, SourceLine
from kernelgauge.model.places import is_users_file

_LONGEST_MESSAGE = 1200  # characters: enough for a Triton compile error with its excerpt
_ALLOCATOR_STAMPS = ("[enforce fail at alloc_cpu.cpp:", "std::bad_alloc")
# A GPU's runtime, its driver and its libraries have no type for a failed allocation, only a text.
_NO_DEVICE_MEMORY = re.compile(
    r"(CUDA|HIP)( driver)? error: out of memory"
    r"|Triton Error \[(CUDA|HIP)\]:.* out of memory"
    r"|\b(CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory)\b"
    r"|\b(CU|HIP)[A-Z_]+_ALLOC(ATION)?_FAILED\b"
    # These two libraries give a vaguer status if there is no room for their handle.
    r"|_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR),? when calling `(cublas|cusolverDn)Create"
)
_NO_CUDA_LIBRARY = re.compile(
    r"\blib(cuda|cudart|c10_cuda|torch_cuda)\.so[.\d]*: cannot open shared"
)


class UsageError(Exception):
    """A mistake of the user's. The CLI prints the message, with no traceback, and exits 2."""


class DeclarationError(UsageError, ValueError):
    """A declaration is faulty: a wrong argument, or a builder or reference that raises."""


class KernelFault(AssertionError):
    """The emulator caught a kernel in a fault, such as a stray access or a race."""

    def __init__(
        self,
        kind: Kind,
        message: str,
        source: SourceLine | None = None,
        program: tuple[int, int, int] | None = None,
        argument: str = "",
        offset: int | None = None,
    ) -> None:
        super().__init__(kind, message, source, program, argument, offset)
        self.kind = kind
        self.message = message
        self.source = source
        self.program = program
        self.argument = argument
        self.offset = offset  # in elements, from the argument's pointer

    def __str__(self) -> str:
        return f"{self.source}: {self.message}" if self.source else self.message


class Unsupported(Exception):
    """Something could not be checked. The op is `unchecked`, never `passed`."""

    def __init__(self, message: str, source: SourceLine | None = None) -> None:
        super().__init__(message, source)
        self.message = message
        self.source = source

    def __str__(self) -> str:
        return f"{self.source}: {self.message}" if self.source else self.message


class NoMemory(Unsupported):
    """The machine has too little memory for a case, which says nothing of the kernel."""


class ContextLost(Unsupported):
    """Nothing more can run on the card in this process."""


class NoSuchDevice(Unsupported, RuntimeError):
    """The code asks for a GPU that is not there. It may catch that as CUDA's own error."""


def finding_of(fault: KernelFault) -> Finding:
    return Finding(fault.kind, str(fault), fault.argument, fault.source)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an allocation failed, in this error or in one that led to it."""
    torch = sys.modules.get("torch")
    types = (MemoryError, torch.OutOfMemoryError) if torch else (MemoryError,)
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, types) or _is_from_cpu_allocator(error) or _is_from_a_gpu(error):
            return True
        seen.add(id(error))
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return False


def leaves_unchecked(error: BaseException) -> bool:
    """Whether the error is the machine's or the harness's, and says nothing of the kernel."""
    return isinstance(error, Unsupported) or is_out_of_memory(error) or needs_real_cuda(error)


def needs_real_cuda(error: BaseException) -> bool:
    """Whether a binary for real GPUs could not be loaded, since the machine lacks CUDA."""
    texts = f"{error} {error.__cause__}" if isinstance(error, ImportError | OSError) else ""
    return _NO_CUDA_LIBRARY.search(texts) is not None


def why_unchecked(error: BaseException) -> str:
    """The sentence for an error for which `leaves_unchecked` holds."""
    if isinstance(error, Unsupported):
        return str(error)
    if needs_real_cuda(error):
        return f"it loads a binary for real GPUs, and the emulator needs sources: {describe(error)}"
    return f"out of memory: {describe(error)}"


def _is_from_a_gpu(error: BaseException) -> bool:
    first_line = str(error).partition("\n")[0] if isinstance(error, RuntimeError) else ""
    return _NO_DEVICE_MEMORY.search(first_line) is not None


def _is_from_cpu_allocator(error: BaseException) -> bool:
    """Torch has no type for this error, but stamps it with the C++ file that threw it.

    Python code that raises the same text does not count.
    """
    if type(error) is not RuntimeError or not str(error).startswith(_ALLOCATOR_STAMPS):
        return False
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is None:
        return False
    return trace.tb_frame.f_code.co_code[trace.tb_lasti] != opcode.opmap["RAISE_VARARGS"]


def raised_at(error: BaseException) -> SourceLine | None:
    """The innermost line of the user's own code that the error passed through."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users_file(frame.filename):
            return SourceLine(frame.filename, frame.lineno or 0)
    return None


def describe(error: BaseException) -> str:
    """An error's type, text and place, short enough to stand in for its traceback."""
    text = str(error).strip()
    if len(text) > _LONGEST_MESSAGE:
        text = f"{text[: _LONGEST_MESSAGE // 2]} ... {text[-_LONGEST_MESSAGE // 2 :]}"
    place = raised_at(error)
    return type(error).__name__ + (f": {text}" if text else "") + (f" ({place})" if place else "")
