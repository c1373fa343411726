"""Inline PTX that is one instruction with an effect, rewritten as the operation that it is."""

import re
from typing import Final

from kernelgauge.engines.ttir.ir import markers
from kernelgauge.engines.ttir.ir.nodes import Operation

_SPECIAL: Final = re.compile(r"mov\.\w+ \$0, ?%(smid|globaltimer|clock64|clock) ?;?")
_LOAD: Final = re.compile(r"ld((?:\.[\w:]+)*)\.[bfsu](\d+) \$0, ?\[ ?\$1(?: ?\+ ?0)? ?\] ?;?")
_SIGNALLING: Final = re.compile(r"\.(volatile|acquire|relaxed|cv)\b")


def rewrite(op: Operation) -> None:
    if op.name != "tt.elementwise_inline_asm" or op.attributes["packed_element"] != 1:
        return
    code = " ".join(op.attributes["asm_string"].split())
    if special := _SPECIAL.fullmatch(code):
        op.name = markers.MULTIPROCESSOR_ID if special[1] == "smid" else markers.CLOCK
    elif (load := _LOAD.fullmatch(code)) and ".global" in load[1] and len(op.operands) == 1:
        element = op.results[0].type.element
        if op.operands[0].type.pointee == element and element.endswith(load[2]):
            op.name, op.attributes = "tt.load", {"isVolatile": bool(_SIGNALLING.search(load[1]))}
