"""The exceptions that cross layers."""

from kernelgauge.model.findings import Finding, Kind, SourceLine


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


def finding_of(fault: KernelFault) -> Finding:
    return Finding(fault.kind, str(fault), fault.argument, fault.source)
