"""Take over Triton's autotuner, so that the harness picks the config and timings do not."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from kernelgauge.bridge.tuning import cache
from kernelgauge.bridge.tuning.cache import Cache, Cached, Decision

# Triton's autotuner passes over a config that raises one of these.
_UNFIT = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


@dataclass(frozen=True)
class Choice:
    """The autotuner's part in a launch."""

    config: Any
    candidates: tuple[Any, ...]  # the configs left after pruning
    labels: tuple[str, ...]  # of all its configs
    trial: bool


@dataclass(frozen=True, eq=False)
class Pick:
    """How one launch was configured by a real autotuner, or by code that does the same."""

    function: Any  # the kernel's Python function
    keywords: Mapping[str, Any]  # of the launch, without its tensors
    config: Any = None  # known only if Triton's own `Autotuner.run` made the launch
    signature: tuple[Any, ...] = ()  # see `signature_of`


@dataclass(frozen=True)
class Tuning:
    pick: int = 0  # 0 to n - 1 select each autotuner's n configs (after pruning) in order
    first_call: bool = False  # make a trial run first for each new key, as a cold autotuner does
    records: bool = False  # keep the `Tuner.decisions`
    pinned: Sequence[Pick] = ()  # if there are any, autotuners repeat them and offer nothing else
    inherited: Cache = field(default_factory=dict)  # what the autotuners' caches start with

    def for_inner_mode(self, *, first_call: bool = False) -> "Tuning":
        """A launch mode inside this one keeps the pinned and inherited configs."""
        return Tuning(first_call=first_call, pinned=self.pinned, inherited=self.inherited)


def signature_of(autotuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Tell an autotuner's launch from its launches on other shapes, dtypes or integers."""
    parts: list[Any] = [label_of(config) for config in autotuner.configs]
    for value in (*args, *kwargs.values()):
        if hasattr(value, "shape"):
            parts.append((tuple(value.shape), str(getattr(value, "dtype", ""))))
        elif isinstance(value, int | str):
            parts.append(value)
    return tuple(parts)


def label_of(config: Any) -> str:
    settings = config.all_kwargs().items()
    return ", ".join(
        f"{name}={value}" for name, value in settings if (name, value) != ("num_ctas", 1)
    )


class Tuner:
    """Runs autotuners during one launch mode, and restores their state afterwards."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.choice: Choice | None = None  # set while an autotuner's launch is under way
        self.cache = dict(tuning.inherited)
        self.decisions: list[Decision] = []
        self._found: dict[Any, dict[str, Any]] = {}
        self._labels: dict[Any, tuple[str, ...]] = {}
        self._candidates: dict[tuple[Any, Any], tuple[Any, ...]] = {}
        self._launches: Counter[Any] = Counter()  # of each autotuner, while picks are pinned

    def restore(self) -> None:
        for autotuner, state in self._found.items():
            vars(autotuner).clear()
            vars(autotuner).update(state)
        self._found.clear()

    def _take_over(self, autotuner: Any) -> None:
        if autotuner not in self._found:
            self._found[autotuner] = dict(vars(autotuner))
            self._labels[autotuner] = tuple(map(label_of, autotuner.configs))
            autotuner.cache = {}

    def rank(
        self, autotuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[float]:
        """Return made-up timings that rank the picked config first.

        This steers an autotuner subclass that overrides `run` and benchmarks the configs itself.
        """
        self._take_over(autotuner)
        for pick in self.tuning.pinned:
            is_its_own = pick.function is autotuner.base_fn
            if is_its_own and config.all_kwargs().items() <= pick.keywords.items():
                return [0.5] * 3
        configs = tuple(autotuner.configs)
        at = configs.index(config) if config in configs else 0
        behind = (at - self.tuning.pick) % len(configs)
        if behind == 1 and self.tuning.first_call:
            self._try(autotuner, config, configs, args, kwargs)
        return [1.0 + behind] * 3  # three quantiles

    def check_disk_cache(
        self, autotuner: Any, key: Any, configs: Any, bench: Callable[[], None]
    ) -> bool:
        """Bypass the autotuner's disk cache, so that a real GPU never reads made-up timings."""
        bench()
        return False

    def run(self, autotuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._take_over(autotuner)
        autotuner.nargs = dict(zip(autotuner.arg_names, args, strict=False))
        try:
            return self._run(autotuner, args, kwargs)
        finally:
            autotuner.nargs = None

    def _run(self, autotuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = _tuning_key(autotuner, kwargs)
        if not self.tuning.pinned and (cached := self.cache.get((autotuner, key))):
            return self._run_cached(autotuner, key, cached, args, kwargs)
        cold = (autotuner, key) not in self._candidates
        if cold:
            several = len(autotuner.configs) > 1
            pruned = autotuner.prune_configs(kwargs) if several else autotuner.configs
            self._candidates[autotuner, key] = tuple(pruned)
        candidates = self._candidates[autotuner, key]
        if self.tuning.pinned:
            signature = signature_of(autotuner, args, kwargs)
            candidates = (self._pinned_config(autotuner, signature, candidates),)
        # Once `pick` has gone through all the configs, each further round offsets the autotuners
        # against each other, so that every pair of configs is reached.
        rounds, first = divmod(self.tuning.pick, len(candidates))
        first = (first + rounds * list(self._found).index(autotuner)) % len(candidates)
        order = candidates[first:] + candidates[:first]
        if cold and self.tuning.first_call and len(order) > 1:
            # One timing run with another config has the same side effects on the arguments as the
            # hundreds that a real autotuner makes.
            for config in (*order[1:], order[0]):
                if self._try(autotuner, config, candidates, args, kwargs):
                    break
            autotuner.pre_hook(_named(autotuner, order[0], kwargs), reset_only=True)
        for at, config in enumerate(order):
            try:
                compiled = self._run_with(autotuner, key, config, candidates, args, kwargs)
            except _UNFIT:
                if config is order[-1]:
                    raise
                continue
            arguments = {}
            if self._records(autotuner):
                arguments = cache.outlines(autotuner, kwargs)
                self._record(autotuner, kwargs, config, candidates, order[:at])
            self.cache[autotuner, key] = Cached(config, candidates, arguments)
            return compiled

    def _run_cached(
        self,
        autotuner: Any,
        key: tuple[Any, ...],
        cached: Cached,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """As in Triton, nothing is pruned here, and a config that is unfit for the call raises."""
        config, unfit = cached.config, []
        try:
            return self._run_with(autotuner, key, config, cached.candidates, args, kwargs)
        except _UNFIT:
            unfit.append(config)
            raise
        finally:
            if self._records(autotuner):
                offered = cache.pruned_for(autotuner, kwargs)
                self._record(autotuner, kwargs, config, offered, unfit, cached)

    def _run_with(
        self,
        autotuner: Any,
        key: tuple[Any, ...],
        config: Any,
        candidates: tuple[Any, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        autotuner.best_config = autotuner.cache[key] = config
        if config.pre_hook is not None:
            config.pre_hook(_named(autotuner, config, kwargs))
        return self._launch(autotuner, config, candidates, args, kwargs, trial=False)

    def _records(self, autotuner: Any) -> bool:
        return self.tuning.records and len(autotuner.configs) > 1

    def _record(
        self,
        autotuner: Any,
        kwargs: dict[str, Any],
        config: Any,
        offered: Sequence[Any],
        unfit: Sequence[Any],
        cached: Cached | None = None,
    ) -> None:
        values, dtypes = _key_parts(autotuner, kwargs)
        is_pruned = autotuner.early_config_prune or autotuner.perf_model
        labels = tuple(map(label_of, offered)) if is_pruned else self._labels[autotuner]
        label, key_lacks = label_of(config), None
        if cached and (unfit or label not in labels):
            key_lacks = cache.lacking_from_key(autotuner, kwargs, cached)
        decision = Decision(
            kernel=autotuner.base_fn.__name__,
            key=tuple(repr(cache.outline(value)) for value in values),
            dtypes=dtypes,
            config=label,
            offered=labels,
            unfit=frozenset(map(label_of, unfit)),
            is_cold=cached is None,
            prunes_by_key=not is_pruned or cache.prunes_by_key(autotuner, kwargs, offered),
            key_lacks=key_lacks,
        )
        if decision not in self.decisions:
            self.decisions.append(decision)

    def _pinned_config(
        self, autotuner: Any, signature: tuple[Any, ...], candidates: tuple[Any, ...]
    ) -> Any:
        """The config that a launch is pinned to.

        A launch with a pick's signature gets that pick even if pruning would drop it, as from a
        cache. The n-th launch of other sizes gets the n-th pick, unless pruning rules that out.
        """
        pinned = self.tuning.pinned
        picks = [pick for pick in pinned if pick.config and pick.function is autotuner.base_fn]
        turn = self._launches[autotuner]
        self._launches[autotuner] += 1
        for pick in picks:
            if pick.signature == signature:
                return pick.config
        for config in candidates:
            if picks and label_of(config) == label_of(picks[turn % len(picks)].config):
                return config
        return candidates[0]

    def _try(
        self,
        autotuner: Any,
        config: Any,
        candidates: tuple[Any, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> bool:
        """Make a timing run, between the autotuner's hooks. False if the config is unfit."""
        named = _named(autotuner, config, kwargs)
        if config.pre_hook is not None:
            config.pre_hook(named)
        autotuner.pre_hook(named)
        try:
            self._launch(autotuner, config, candidates, args, kwargs, trial=True)
        except Exception as error:
            autotuner.post_hook(named, exception=error)
            if isinstance(error, _UNFIT):
                return False
            raise
        autotuner.post_hook(named, exception=None)
        return True

    def _launch(
        self,
        autotuner: Any,
        config: Any,
        candidates: tuple[Any, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        trial: bool,
    ) -> Any:
        outer, self.choice = self.choice, Choice(config, candidates, self._labels[autotuner], trial)
        try:
            return autotuner.fn.run(*args, **kwargs, **config.all_kwargs())
        finally:
            self.choice = outer


def _named(autotuner: Any, config: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**autotuner.nargs, **kwargs, **config.all_kwargs()}


def _tuning_key(autotuner: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """As on a GPU, calls that agree in the `key` arguments and in dtypes share one choice."""
    if len(autotuner.configs) == 1:
        return ()
    values, dtypes = _key_parts(autotuner, kwargs)
    return (*values, *dtypes)


def _key_parts(autotuner: Any, kwargs: dict[str, Any]) -> tuple[list[Any], tuple[str, ...]]:
    named = {**autotuner.nargs, **{k: v for k, v in kwargs.items() if k in autotuner.arg_names}}
    dtypes = tuple(str(value.dtype) for value in named.values() if hasattr(value, "dtype"))
    return [named[name] for name in autotuner.keys if name in named], dtypes
