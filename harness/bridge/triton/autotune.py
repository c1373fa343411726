"""Take over Triton's autotuner, so that the harness picks the config and timings do not."""

from dataclasses import dataclass
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

# Triton's autotuner passes over a config that raises one of these.
_UNFIT = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


@dataclass(frozen=True)
class Tuning:
    pick: int = 0  # 0 to n - 1 select each autotuner's n configs (after pruning) in order
    first_call: bool = False  # make a trial run first for each new key, as a cold autotuner does


@dataclass(frozen=True)
class Choice:
    """The autotuner's part in a launch."""

    config: Any
    candidates: tuple[Any, ...]  # the configs left after pruning
    labels: tuple[str, ...]  # of all its configs
    trial: bool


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
        self._found: dict[Any, dict[str, Any]] = {}
        self._labels: dict[Any, tuple[str, ...]] = {}
        self._candidates: dict[tuple[Any, Any], tuple[Any, ...]] = {}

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
        configs = tuple(autotuner.configs)
        at = configs.index(config) if config in configs else 0
        behind = (at - self.tuning.pick) % len(configs)
        if behind == 1 and self.tuning.first_call:
            self._try(autotuner, config, configs, args, kwargs)
        return [1.0 + behind] * 3  # three quantiles

    def run(self, autotuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._take_over(autotuner)
        autotuner.nargs = dict(zip(autotuner.arg_names, args, strict=False))
        try:
            return self._run(autotuner, args, kwargs)
        finally:
            autotuner.nargs = None

    def _run(self, autotuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = _tuning_key(autotuner, kwargs)
        cold = (autotuner, key) not in self._candidates
        if cold:
            several = len(autotuner.configs) > 1
            pruned = autotuner.prune_configs(kwargs) if several else autotuner.configs
            self._candidates[autotuner, key] = tuple(pruned)
        candidates = self._candidates[autotuner, key]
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
        for config in order:
            autotuner.best_config = autotuner.cache[key] = config
            if config.pre_hook is not None:
                config.pre_hook(_named(autotuner, config, kwargs))
            try:
                return self._launch(autotuner, config, candidates, args, kwargs, trial=False)
            except _UNFIT:
                if config is order[-1]:
                    raise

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
    named = {**autotuner.nargs, **{k: v for k, v in kwargs.items() if k in autotuner.arg_names}}
    dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
    return (*(named[name] for name in autotuner.keys if name in named), *dtypes)
