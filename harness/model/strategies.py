"""Draw from, and shrink, the params that a declaration gives as Hypothesis strategies."""

import contextlib
import random
from collections.abc import Callable
from typing import Any

import hypothesis
from hypothesis.strategies import SearchStrategy


def _settings(examples: int, *phases: hypothesis.Phase) -> hypothesis.settings:
    # All explicit: `CI=true` and the user's profile change the defaults.
    return hypothesis.settings(
        max_examples=examples,
        phases=phases,
        database=None,
        deadline=None,
        derandomize=False,
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def draw(strategy: SearchStrategy[Any], count: int, seed: int) -> list[Any]:
    """Up to `count` examples: fewer if the strategy has no more, and none if it has none."""
    examples: list[Any] = []

    @hypothesis.seed(seed)
    @_settings(count, hypothesis.Phase.generate)
    @hypothesis.given(strategy)
    def collect(example: Any) -> None:
        examples.append(example)

    with contextlib.suppress(hypothesis.errors.Unsatisfiable):
        collect()
    return examples


def simplest(
    strategy: SearchStrategy[Any], condition: Callable[[Any], bool], tries: int = 20
) -> Any:
    """The simplest example that meets `condition`. Raises LookupError if `tries` find none."""
    settings = _settings(tries, hypothesis.Phase.generate, hypothesis.Phase.shrink)
    try:
        return hypothesis.find(strategy, condition, settings=settings, random=random.Random(0))
    except (hypothesis.errors.NoSuchExample, hypothesis.errors.Flaky) as error:
        raise LookupError from error
