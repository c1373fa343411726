"""Make a failing case small and plain, so that what is left of it explains the failure.

Hypothesis shrinks the params that are strategies, and this module shrinks everything else.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Final

from kernelgauge.generate.sizes import edges
from kernelgauge.model.case import PLAIN, Case
from kernelgauge.model.op import Op
from kernelgauge.model.options import Size, holds

_MOST_TRIALS: Final = 200
_MOST_TRIALS_BRIEFLY: Final = 30  # for a warning, and for each cause after the first
_MOST_SECONDS: Final = 30.0
_BISECTIONS: Final = 8
_MOST_CHOICES: Final = 8  # of a param's listed values, from the first


def _plainer_specs(count: int) -> Iterator[Callable[..., Any]]:
    """Edits of a tuple of specs: all at once, then one by one."""
    for change in ({"layout": PLAIN.layout}, {"values": PLAIN.values}):
        for at in (None, *range(count)):
            yield lambda now, at=at, change=change: tuple(
                replace(spec, **change) if at in (None, index) else spec
                for index, spec in enumerate(now)
            )


class Shrinker:
    def __init__(self, op: Op, case: Case, fails: Callable[[Case], bool], briefly: bool) -> None:
        self._op, self._fails = op, fails
        self._most_trials = _MOST_TRIALS_BRIEFLY if briefly else _MOST_TRIALS
        self.case = case
        self._tried = {repr(case): True}
        self._deadline = time.monotonic() + _MOST_SECONDS

    def run(self) -> Case:
        case = self.case
        self._try(Case(case.params, case.dtype, case.seed, guarantee=case.guarantee))
        for _ in range(3):
            before = self.case
            self._params()
            self._circumstances()
            self._earlier_call()
            if self.case is before:
                break
        return self.case

    def _try(self, case: Case) -> bool:
        """Keep `case` if it fails too."""
        key = repr(case)
        if key not in self._tried:
            if len(self._tried) > self._most_trials or time.monotonic() > self._deadline:
                return False
            allowed = case.params is self.case.params or holds(self._op.where, case.params)
            self._tried[key] = allowed and self._fails(case)
        if self._tried[key] and key != repr(self.case):
            self.case = case
        return self._tried[key]

    def _try_with(self, field: str, value: Any) -> bool:
        return self._try(replace(self.case, **{field: value}))

    def _try_params(self, /, **changes: Any) -> bool:
        return self._try_with("params", {**self.case.params, **changes})

    def _circumstances(self) -> None:
        plain = Case(self.case.params, self.case.dtype)
        for name in ("unused", "frozen", "first_call", "second_call", "resync", "config"):
            self._try_with(name, getattr(plain, name))
        for name in ("upstream", "specs"):
            if not self._try_with(name, (PLAIN,)):
                for edit in _plainer_specs(len(getattr(self.case, name))):
                    self._try_with(name, edit(getattr(self.case, name)))

    def _earlier_call(self) -> None:
        """Make the call that fills the autotuner's cache plain, and as like this one as can be."""
        if (earlier := self.case.tuned_by) is None or self._try_with("tuned_by", None):
            return

        def still_fails(candidate: Case) -> bool:
            nonlocal earlier
            if is_kept := self._try_with("tuned_by", candidate):
                earlier = candidate
            return is_kept

        still_fails(Case(earlier.params, earlier.dtype, earlier.seed, config=earlier.config))
        for name, value in earlier.params.items():
            others = {key: kept for key, kept in earlier.params.items() if key != name}
            spec = self._op.params[name]
            if not still_fails(replace(earlier, params=others)) and isinstance(spec, Size):
                for smaller in [size for size in edges(spec) if size < value]:
                    if still_fails(replace(earlier, params={**others, name: smaller})):
                        break

    def _params(self) -> None:
        specs = self._op.params
        sizes = {name: spec for name, spec in specs.items() if isinstance(spec, Size)}
        while self._op.where and self._halve_together(sizes):
            pass
        for name, spec in specs.items():
            now = self.case.params[name]
            if isinstance(spec, Size):
                self._size(name, spec)
            elif isinstance(spec, tuple):
                for choice in spec[:_MOST_CHOICES]:
                    if choice is now or self._try_params(**{name: choice}):
                        break
            else:
                self._drawn(name, spec)

    def _halve_together(self, sizes: dict[str, Size]) -> bool:
        """Sizes that `where` ties to each other cannot shrink one at a time."""
        params = self.case.params
        halves = {
            name: max(spec.low, params[name] // 2 // spec.multiple_of * spec.multiple_of)
            for name, spec in sizes.items()
        }
        smaller = {name: half for name, half in halves.items() if half < params[name]}
        return bool(smaller) and self._try_params(**smaller)

    def _size(self, name: str, spec: Size) -> None:
        now, passed = self.case.params[name], None
        if not isinstance(now, int):
            return
        # From the bottom up, since failing is not monotone in size, and small cases are cheap.
        for smaller in [n for n in edges(replace(spec, high=max(now, spec.low))) if n < now]:
            if self._try_params(**{name: smaller}):
                break
            passed = smaller
        if passed is None:
            return
        for _ in range(_BISECTIONS):
            gap = (self.case.params[name] - passed) // spec.multiple_of
            middle = passed + gap // 2 * spec.multiple_of
            if gap < 2:
                return
            if not self._try_params(**{name: middle}):
                passed = middle

    def _drawn(self, name: str, strategy: Any) -> None:
        from kernelgauge.model.strategies import simplest

        start = self.case

        def fails(value: Any) -> bool:
            return self._try(replace(start, params={**start.params, name: value}))

        with contextlib.suppress(LookupError):
            fails(simplest(strategy, fails))
