from dataclasses import replace

import pytest
from checking import declare, kinds, search

import kernelgauge as kg

pytestmark = pytest.mark.usefixtures("in_tmp")


def test_an_earlier_failure_runs_first_for_as_long_as_the_declaration_allows_it(in_tmp):
    op = declare(lambda x: x + x + (len(x) == 40), lambda x: x + x)
    assert kinds(search(op, examples=1)) == []
    assert kinds(search(op)) == ["mismatch"]
    (in_tmp / ".kernelgauge/bundles/vector-float32-damaged.kgb").write_text("damaged")

    again = search(op, examples=1, seed=5)
    assert (kinds(again), again.replay.count, again.replay.fails_again) == (["mismatch"], 1, True)
    mended = search(replace(op, kernel=op.reference), examples=1)
    assert (mended.status, mended.replay.count > 0, mended.cases) == ("passed", True, 1)
    narrowed = search(replace(op, params={"n": kg.size(0, 39)}))
    assert (narrowed.status, narrowed.replay.count) == ("passed", 0)
