"""The judge calls a kernel again, and the run must not notice."""

import random
from types import SimpleNamespace

import torch

CALLS = 0
HISTORY = []


class Scales:
    updates = 0

    def __init__(self):
        self.largest = torch.zeros(())
        self.draws = random.Random(0)

    def update(self, x):
        Scales.updates += 1
        self.largest += x.detach().abs().max().cpu()
        self.last = self.draws.random()


def test_counters_and_statistics_are_those_of_the_run_alone(traced, monkeypatch):
    def state_after(run):
        monkeypatch.setitem(globals(), "CALLS", 0)
        monkeypatch.setitem(globals(), "HISTORY", [])
        monkeypatch.setattr(Scales, "updates", 0)
        scales, settings, offset = Scales(), SimpleNamespace(step=0), 0

        def count():
            global CALLS
            CALLS += 1
            HISTORY.append(CALLS)

        def kernel(x):
            nonlocal offset
            count()
            scales.update(x)
            settings.step += 1
            offset += x.numel()
            return x + x

        def program(function):
            for step in (1.0, 2.0):
                function(torch.full((4,), step, device="cuda", requires_grad=True)).sum().backward()

        run(program, kernel)
        kept = [scales.largest.item(), scales.largest._version, scales.last, Scales.updates]
        return [CALLS, HISTORY, settings.step, offset, *kept]

    def alone(program, kernel):
        traced(lambda: program(kernel))

    def judged(program, kernel):
        result = traced(program, kernel, lambda x: 2 * x)
        assert (result.judged, result.findings) == ({"kernel": 2}, [])

    expected = state_after(alone)
    assert expected[:5] == [2, [1, 2], 2, 8, 3.0]
    assert state_after(judged) == expected
