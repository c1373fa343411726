"""The least time that some work could take on a card, by its data sheet."""

from dataclasses import dataclass

from kernelgauge.model.gpus import Gpu


@dataclass(frozen=True)
class LeastWork:
    distinct_bytes: float
    dot_flops: float = 0
    dot_bits: int | None = None  # the width of the narrowest operands

    def seconds_to_move(self, gpu: Gpu) -> float:
        return self.distinct_bytes / gpu.bandwidth

    def seconds_to_multiply(self, gpu: Gpu) -> float:
        """Tensor cores are at best twice as fast on operands of half the width."""
        return self.dot_flops / gpu.tensor_flops * (self.dot_bits or 16) / 16

    def floor(self, gpu: Gpu) -> float:
        return max(self.seconds_to_move(gpu), self.seconds_to_multiply(gpu))
