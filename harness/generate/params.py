"""Draw an op's params at random. Hypothesis draws those that are strategies, and no others."""

import random
from collections.abc import Iterator
from typing import Any, Final

from kernelgauge.generate.sizes import draw_size
from kernelgauge.model.errors import DeclarationError, describe
from kernelgauge.model.op import Op
from kernelgauge.model.options import Predicate, Size, holds

_BATCH: Final = 64
_MOST_REJECTED: Final = 10_000  # draws in a row, after which a predicate is taken never to hold
_MOST_REJECTED_EXAMPLES: Final = 2_000  # Hypothesis is far slower
_EQUAL_SIZES: Final = 0.1  # the share of sizes that repeat another, as a square matrix's do


def _examples(strategy: Any, rng: random.Random) -> Iterator[Any]:
    from kernelgauge.model.strategies import draw  # most ops do without importing Hypothesis

    while True:
        try:
            batch = draw(strategy, _BATCH, rng.getrandbits(32))
        except Exception as error:
            raise DeclarationError(f"a strategy in `params` raised {describe(error)}") from error
        if not batch:
            raise DeclarationError("a strategy in `params` gives no example")
        # Hypothesis puts its smallest first, and near-copies together.
        yield from rng.sample(batch, len(batch))


def draw_params(
    op: Op, rng: random.Random, when: Predicate | None = None
) -> Iterator[dict[str, Any]]:
    """Params for which the op's `where` holds, and `when` too. It ends if none can be found."""
    examples = {
        name: _examples(spec, rng)
        for name, spec in op.params.items()
        if not isinstance(spec, Size | tuple)
    }
    rejected = 0
    while rejected < (_MOST_REJECTED_EXAMPLES if examples else _MOST_REJECTED):
        params: dict[str, Any] = {}
        sizes: list[int] = []
        for name, spec in op.params.items():
            if isinstance(spec, Size):
                other = rng.choice(sizes) if sizes and rng.random() < _EQUAL_SIZES else None
                sizes.append(other if other and other in spec else draw_size(spec, rng))
                params[name] = sizes[-1]
            else:
                params[name] = next(examples[name]) if name in examples else rng.choice(spec)
        if holds(op.where, params) and holds(when, params):
            rejected = 0
            yield params
        else:
            rejected += 1
