from kernelgauge.model.findings import SourceLine
from kernelgauge.ttir import Module


class Kernel:
    def __init__(self, module: Module) -> None:
        self.name = ""
        self.lines: frozenset[SourceLine] = frozenset()
