"""What the emulator may ask of Triton's compiler."""

from typing import Protocol


class Compiler(Protocol):
    """Compiles the launch for its GPU. That is slow, so it is asked only to confirm a suspect."""

    def assembly(self) -> tuple[str, str]:
        """The TTGIR and the PTX."""

    def relies_on_hint(self, line: int) -> bool:
        """Whether the PTX would differ without the hints on that line."""
