"""The code that version-2.kgb names: two modules, one of which loses half of its gradient."""

import dataclasses
import enum
import functools

import torch


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Settings:
    mode: Mode
    tags: frozenset


class Scaled(torch.nn.Linear):
    def __init__(self, factor):
        super().__init__(4, 4)
        self.settings = Settings(Mode.FAST, frozenset({"a"}))
        self.scale = lambda x: x * factor
        self.squash = functools.partial(torch.softmax, dim=-1)

    def forward(self, x):
        assert self.settings == Settings(Mode.FAST, frozenset({"a"}))
        return self.squash(self.scale(super().forward(x)))


def half_detached(self, x):
    return Scaled.forward(self, x / 2 + x.detach() / 2)
