"""The AdamW kernel as a `torch.optim.Optimizer`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from kernelgauge.kernels._adamw import Rule, adamw, check_options

STATE = ("exp_avg", "exp_avg_sq", "step")
OPTIONS = ("lr", "betas", "eps", "weight_decay", "rule", "bias_correction")


class AdamW(torch.optim.Optimizer):
    """A replacement for `torch.optim.AdamW`, whose checkpoints it shares.

    Its state is float32 whatever the parameters are, and stays on their GPU. `torch.amp.GradScaler`
    unscales and skips through it with no host sync. See `adamw` for `rule` and `bias_correction`.
    """

    # Makes GradScaler hand over `grad_scale` and `found_inf` as attributes.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        rule: Rule = "pytorch",
        bias_correction: bool = True,
    ) -> None:
        check_options(lr, betas, eps, weight_decay, rule)
        values = lr, betas, eps, weight_decay, rule, bias_correction
        super().__init__(params, dict(zip(OPTIONS, values, strict=True)))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_supported(param_group, "params")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None, *, skip: Tensor | None = None) -> Any:
        """Update the parameters that have gradients, unless the one value in `skip` is not 0."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        overflow = getattr(self, "found_inf", None)
        if overflow is not None:
            skip = overflow if skip is None else torch.logical_or(skip, overflow)
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            states = [self.state[param] or self._start(param) for param in params]
            adamw(
                params,
                [param.grad for param in params],
                *[[state[name] for state in states] for name in STATE],
                **{name: group[name] for name in OPTIONS},
                skip=skip,
                grad_scale=getattr(self, "grad_scale", None),
            )
        return loss

    def _start(self, param: Tensor) -> dict[str, Tensor]:
        state = self.state[param]
        state["step"] = param.new_zeros((), dtype=torch.float32)
        state["exp_avg"] = torch.zeros_like(param, dtype=torch.float32)
        state["exp_avg_sq"] = torch.zeros_like(param, dtype=torch.float32)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this optimizer or of `torch.optim.AdamW`."""
        for group in state_dict["param_groups"]:
            _check_supported(group, "state_dict")
        # The base class rounds the state to the dtype of the parameters, so it is placed afresh:
        # from what the user's pre-hooks made of it, and before their post-hooks see it.
        loaded: dict[str, Any] = {}
        with (
            self.register_load_state_dict_pre_hook(lambda _, final: loaded.update(final)),
            self.register_load_state_dict_post_hook(lambda _: self._place(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _place(self, state_dict: dict[str, Any]) -> None:
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for name in OPTIONS:
                group.setdefault(name, self.defaults[name])
            for param, key in zip(group["params"], saved["params"], strict=True):
                if state := state_dict["state"].get(key):
                    fresh = self._start(param)
                    for name in STATE:
                        fresh[name].copy_(torch.as_tensor(state[name]))


def _check_supported(group: dict[str, Any], argument: str) -> None:
    for option in ("amsgrad", "maximize"):
        if group.get(option):
            raise ValueError(f"{argument} asks for {option}, which this AdamW does not have")
