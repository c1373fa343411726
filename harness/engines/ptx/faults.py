"""Puts the native machine's faults into words."""

from typing import Final, NamedTuple

from kernelgauge.engines.core.bounds import describe_miss
from kernelgauge.engines.core.memory import NOWHERE
from kernelgauge.engines.ptx.decode.steps import ArrayFacts, DecodedStep
from kernelgauge.engines.ptx.kernel import PtxKernel
from kernelgauge.engines.ptx.names import is_users_line, variable_name
from kernelgauge.engines.ptx.records import NOBODY, AccessMode, FaultActor, NativeFault, Problem
from kernelgauge.engines.ptx.shapes import LaunchShape, coordinates
from kernelgauge.engines.ptx.tensors import LaunchTensors
from kernelgauge.model.errors import KernelFault, NoMemory, Unsupported
from kernelgauge.model.findings import Kind, SourceLine

KINDS: Final = {
    Problem.OUT_OF_BOUNDS: Kind.OUT_OF_BOUNDS,
    Problem.MISALIGNED: Kind.MISALIGNED,
    Problem.UNWRITTEN_MEMORY: Kind.UNINITIALIZED,
    Problem.UNSET_REGISTER: Kind.UNINITIALIZED,
    Problem.ABSENT_LANE: Kind.UNINITIALIZED,
    Problem.ZERO_DIVISOR: Kind.UNINITIALIZED,
    Problem.RACE: Kind.RACE,
    Problem.COPY_IN_FLIGHT: Kind.RACE,
    Problem.FAILED_ASSERTION: Kind.DEVICE_ASSERT,
    Problem.TRAP: Kind.DEVICE_ASSERT,
    Problem.DIVERGENT_BARRIER: Kind.HANG,
    Problem.SKIPPED_BARRIER: Kind.HANG,
    Problem.DEADLOCK: Kind.HANG,
    Problem.ENDLESS_REPEAT: Kind.HANG,
    Problem.ENDLESS_WAIT: Kind.HANG,
    Problem.NO_CLOSER: Kind.HANG,
    Problem.BAD_OPERAND: Kind.CRASH,
}
_IN_MEMORY: Final = (
    *(Problem.OUT_OF_BOUNDS, Problem.MISALIGNED, Problem.UNWRITTEN_MEMORY),
    *(Problem.RACE, Problem.COPY_IN_FLIGHT),
)
_USES: Final = ("", "an address", "a branch", "a stored value")
_MEETINGS: Final = {
    "machine.barrier": "a barrier",
    "machine.synchronise_warp": "a __syncwarp",
    "machine.shuffle": "a shuffle",
    "machine.vote": "a vote",
}


class _Element(NamedTuple):
    """What an access touched."""

    words: str  # as in "x[3]"
    miss: str  # why it is out of bounds, if it is
    argument: str = ""
    offset: int | None = None


def access_size(step: DecodedStep) -> int:
    if step.handler == "machine.start_copy" and step.statement is not None:
        return getattr(step.statement.operands[2], "value", 4)
    values = step.sources[2:] if step.handler == "machine.store" else step.results
    count = 1 if step.handler == "machine.atomic" else len(values)
    return max(count, 1) << (step.mode & 3)


def _verb(step: DecodedStep, *, in_array: bool) -> str:
    if step.handler == "machine.atomic":
        return "atomically updates"
    if step.handler == "machine.start_copy":
        return "copies into" if in_array else "reads"
    return "writes" if step.mode & AccessMode.WRITES else "reads"


def _call_in_kernel(step: DecodedStep) -> SourceLine | None:
    """A library makes all its loads in one helper, whose line does not say which load is meant."""
    own = [line for line in step.frames if is_users_line(line)]
    return own[-1] if own and own[-1] != step.source else None


class FaultWording:
    def __init__(self, kernel: PtxKernel, shape: LaunchShape, tensors: LaunchTensors) -> None:
        self._kernel, self._shape, self._tensors = kernel, shape, tensors
        self._steps = kernel.program.steps

    def error_of(self, fault: NativeFault) -> BaseException:
        step, name = self._steps[fault.actor.instruction], self._kernel.name
        if fault.problem == Problem.PYTHON_RAISED:
            return self._placed(self._tensors.raised or KeyboardInterrupt(), fault)
        if fault.problem == Problem.TOO_LARGE:
            return NoMemory(f"a launch of {name} needs more memory than the emulator may take")
        if fault.problem == Problem.NOT_SUPPORTED:
            why = step.refusal or f"it uses the PTX instruction {self._mnemonic(step)}"
            return Unsupported(f"the emulator cannot run {name}: {why}", step.source)
        return self.fault_of(fault)

    def _placed(self, error: BaseException, fault: NativeFault) -> BaseException:
        if not isinstance(error, KernelFault) or error.source is not None:
            return error
        source = self._steps[fault.actor.instruction].source
        block = coordinates(fault.actor.block, self._shape.grid)
        return KernelFault(error.kind, error.message, source, block, error.argument, error.offset)

    def fault_of(self, fault: NativeFault) -> KernelFault:
        step, problem = self._steps[fault.actor.instruction], Problem(fault.problem)
        element = _Element("", "")
        if problem in _IN_MEMORY:
            element = self._element(fault, step)
            what = self._about_memory(fault, step, element)
        else:
            what = self._about_execution(fault, step)
        if fault.use:
            user = self._steps[fault.used_at].source
            where = f" at {user}" if user and user != step.source else ""
            what += f", and the value reaches {_USES[fault.use]}{where}"
        block = coordinates(fault.actor.block, self._shape.grid)
        thread = coordinates(fault.actor.thread, self._shape.block)
        message = f"thread {thread} of block {block} of {self._kernel.name} {what}"
        if call := _call_in_kernel(step):
            message += f". The kernel calls this code{self._place(call, step.source)}"
        kind = KINDS[problem]
        return KernelFault(kind, message, step.source, block, element.argument, element.offset)

    def _mnemonic(self, step: DecodedStep) -> str:
        return step.statement.mnemonic if step.statement else step.handler

    def _element(self, fault: NativeFault, step: DecodedStep) -> _Element:
        if fault.in_array:
            return self._element_of_array(self._kernel.program.arrays[fault.area], fault, step)
        region = self._tensors.memory.regions[fault.area]
        if region.index == NOWHERE:
            return _Element(
                f"address {fault.offset % 2**64:#x}", "which lies in no tensor or array"
            )
        if not region.low <= fault.offset < region.high and fault.problem != Problem.OUT_OF_BOUNDS:
            holders = (
                view for view in region.storage.regions if view.low <= fault.offset < view.high
            )
            region = next(holders, region)
        offset = region.element(fault.offset)
        miss = describe_miss(region, fault.offset)
        return _Element(f"{region.name}[{offset}]", miss, region.name, offset)

    def _element_of_array(
        self, array: ArrayFacts, fault: NativeFault, step: DecodedStep
    ) -> _Element:
        """PTX does not keep the type of an array, so the elements are those of the access."""
        size = self._shape.dynamic_shared_bytes if array.size is None else array.size
        miss = "before its start" if fault.offset < 0 else "past its end"
        if not array.is_shared:
            words = f"byte {fault.offset} of the thread's local arrays"
            return _Element(words, f"outside their {size:,} bytes")
        name = variable_name(array.name)
        itemsize = 1 << (step.mode & 3)
        if step.handler in ("machine.start_copy", "machine.load_rows") or fault.offset % itemsize:
            words = f"byte {fault.offset} of the shared array {name}"
        else:
            words = f"the shared {name}[{fault.offset // itemsize}] (byte {fault.offset})"
        if array.size is None:
            return _Element(words, f"{miss} (the launch gives it {size:,} bytes of shared memory)")
        return _Element(words, f"{miss} (it has {size:,} bytes)")

    def _about_memory(self, fault: NativeFault, step: DecodedStep, element: _Element) -> str:
        access = f"{_verb(step, in_array=bool(fault.in_array))} {element.words}"
        if fault.problem == Problem.OUT_OF_BOUNDS:
            return f"{access}, {element.miss}"
        if fault.problem == Problem.MISALIGNED:
            return f"{access}, at an address that is not a multiple of {access_size(step)} bytes"
        if fault.problem == Problem.UNWRITTEN_MEMORY:
            return f"{access}, which nobody wrote"
        other = self._steps[fault.other.instruction]
        place = self._place(other.source, step.source)
        if fault.problem == Problem.COPY_IN_FLIGHT or fault.other.thread == NOBODY:
            return f"{access}, which the cp.async{place} is writing and has not been waited for"
        verb = _verb(other, in_array=bool(fault.in_array))
        if verb == "writes" and step.handler == "machine.store":
            verb += " with another value"
        who = self._who(fault.other, fault.actor)
        return f"{access}, which {who} {verb}{place} with nothing to order the two"

    def _about_execution(self, fault: NativeFault, step: DecodedStep) -> str:
        match fault.problem:
            case Problem.UNSET_REGISTER:
                return "uses a variable that it has not set"
            case Problem.ABSENT_LANE if fault.other.thread == fault.actor.thread:
                meeting = _MEETINGS.get(step.handler, self._mnemonic(step))
                return f"runs {meeting} with a mask that leaves out its own lane"
            case Problem.ABSENT_LANE:
                return f"shuffles from lane {fault.other.thread % 32}, which takes no part"
            case Problem.ZERO_DIVISOR:
                return "divides an integer by zero, which is unspecified on a GPU"
            case Problem.FAILED_ASSERTION:
                return f"fails an assert: {self._tensors.string_at(fault.offset)}"
            case Problem.TRAP:
                return "runs a trap, which aborts the launch"
            case Problem.BAD_OPERAND:
                return f"gives {self._mnemonic(step)} an operand that is out of its range"
            case Problem.ENDLESS_REPEAT:
                return "never ends: its loop repeats with nothing changed"
            case Problem.ENDLESS_WAIT:
                return "never ends: it waits for a value that no running thread will write"
            case Problem.NO_CLOSER:
                return f"never ends: its loop is no closer to its end after {fault.offset:,} trips"
        return self._about_meeting(fault, step)

    def _about_meeting(self, fault: NativeFault, step: DecodedStep) -> str:
        meeting = _MEETINGS.get(step.handler, self._mnemonic(step))
        if fault.other.thread == NOBODY:
            return f"waits at {meeting} for more threads than will reach it"
        who = self._who(fault.other, fault.actor)
        if fault.other.instruction == NOBODY:
            return f"runs {meeting}, which needs a whole warp, but {who} has exited or is not there"
        other = self._steps[fault.other.instruction]
        elsewhere = _MEETINGS.get(other.handler, self._mnemonic(other))
        if elsewhere == meeting:
            elsewhere = "another"
        elsewhere += self._place(other.source, step.source)
        if fault.problem == Problem.SKIPPED_BARRIER:
            return f"waits at a barrier that {who} skips, to wait at {elsewhere} and then exit"
        return f"waits at {meeting} that {who} does not reach: that one waits at {elsewhere}"

    def _who(self, other: FaultActor, actor: FaultActor) -> str:
        thread = f"thread {coordinates(other.thread, self._shape.block)}"
        if other.block != actor.block:
            return f"{thread} of block {coordinates(other.block, self._shape.grid)}"
        return f"{thread} of the same warp" if other.thread // 32 == actor.thread // 32 else thread

    def _place(self, line: SourceLine | None, beside: SourceLine | None) -> str:
        if line is None:
            return ""
        return f" at line {line.line}" if beside and beside.file == line.file else f" at {line}"
