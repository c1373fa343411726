"""Row sums, with a path that has no loop and so needs a block that holds the row.
Fault: the pruner knows that, but the autotuner's key lacks the flag. A small block that was chosen
for the looping path then serves the other.
"""

import triton
import triton.language as tl

import kernelgauge as kg


def _holding_the_row(configs, arguments, **constants):
    least = arguments["cols"] if constants["ONE_BLOCK"] else 0
    return [config for config in configs if config.kwargs["BLOCK"] >= least]


@triton.jit
def _row_sums(x_ptr, out_ptr, cols, ONE_BLOCK: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, BLOCK if ONE_BLOCK else cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        total += tl.load(x_ptr + row * cols + col, mask=col < cols, other=0.0)
    tl.store(out_ptr + row, tl.sum(total))


def tuned_by(*key):
    configs = [triton.Config({"BLOCK": block}) for block in (16, 128, 256)]
    pruning = {"early_config_prune": _holding_the_row}
    kernel = triton.autotune(configs, list(key), prune_configs_by=pruning)(_row_sums)

    def row_sums(x, one_block):
        out = x.new_empty(len(x))
        kernel[(len(x),)](x.contiguous(), out, x.shape[1], ONE_BLOCK=one_block)
        return out

    return row_sums


def build(make, rows, cols, one_block):
    return {"x": make.tensor(rows, cols), "one_block": one_block}


SPEC = dict(
    reference=lambda x, one_block: x.sum(1),
    params={"rows": kg.size(1, 4), "cols": kg.size(1, 250), "one_block": [False, True]},
    dtypes=["float32"],
)

broken = kg.op(name="broken", kernel=tuned_by("cols"), **SPEC)(build)
fixed = kg.op(name="fixed", kernel=tuned_by("cols", "ONE_BLOCK"), **SPEC)(build)
