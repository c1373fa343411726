"""Reads Triton's IR from MLIR's generic text form."""


class Module: ...


def parse(text: str) -> Module:
    return Module()
