"""Only an exception narrows a draft, and only an exception relates two of its sizes."""

import pytest
import torch
from checking import double, kinds, search

from kernelgauge.tools.capture.jobs import CaptureJob, write_draft
from kernelgauge.tools.capture.summary import summarise
from kernelgauge.workers.command.functions import Named

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp")]


def captured(kernel, reference, calls):
    """The text of the declaration, and the kinds of finding of its check."""
    seen = []
    for call in calls:
        later = {name: summarise(value) for name, value in call.items()}
        kernel(**call)
        seen.append({name: finish() for name, finish in later.items()})
    named = [Named(__name__, function.__name__) for function in (kernel, reference)]
    draft = write_draft(CaptureJob(*named, "cpu", "h100", seen), lambda _: None)
    assert not draft.edits
    exec(draft.text(), scope := {"__name__": "__main__"})
    result = search(scope[draft.name], probes=False)
    assert (result.error, result.unchecked) == (None, [])
    return draft.text(), kinds(result)


def calls_with(*shapes_of_calls):
    torch.manual_seed(0)
    return [
        {name: torch.randn(shape) for name, shape in zip("xyz", shapes, strict=False)}
        for shapes in shapes_of_calls
    ]


def first_row_only(x):
    return torch.cat([x[:1] * 2, x[1:] * 0])


def built_for_32(x):
    return x * (2 if x.shape[1] == 32 else 3)


def squares_only(x):
    return x * (2 if x.shape[0] == x.shape[1] else 3)


def ignores_strides(x):
    return x * (2 if x.is_contiguous() else 3)


def refuses_some_strides_and_ignores_others(x):
    assert x.stride(1) != 0
    return x * (2 if x.stride(1) == 1 or x.shape[1] == 1 else 3)


def declines_odd_sizes(x):
    return None if x.shape[1] % 2 else x * 2


def overwrites_its_input(x):
    return x.mul_(2).clone()


def refuses_a_few_sizes_and_loses_tails(x):
    assert x.shape[1] % 3 != 0
    return x * (3 if x.shape[1] % 32 else 2)


@pytest.mark.parametrize(
    ("kernel", "shapes", "found"),
    [
        (double, [(1, 64), (1, 100)], None),
        (first_row_only, [(1, 64), (1, 100)], "mismatch"),
        (built_for_32, [(7, 32)], "mismatch"),
        (squares_only, [(8, 8), (20, 20)], "mismatch"),
        (ignores_strides, [(7, 32)], "mismatch"),
        (declines_odd_sizes, [(7, 32)], "shape"),
        (overwrites_its_input, [(7, 32)], "input_modified"),
        (refuses_a_few_sizes_and_loses_tails, [(7, 32), (7, 64)], "mismatch"),
    ],
)
def test_what_goes_wrong_in_silence_stays_a_finding(kernel, shapes, found):
    text, failures = captured(kernel, double, calls_with(*([shape] for shape in shapes)))
    assert failures == ([found] if found else []), text


def test_a_layout_is_not_narrowed_past_a_wrong_result():
    kernel = refuses_some_strides_and_ignores_others
    text, failures = captured(kernel, double, calls_with([(7, 32)]))
    assert failures and "contiguous" not in text, text


def one_contiguous_square(x):
    assert x.shape[0] == 1 and x.shape[1] == x.shape[2] and x.is_contiguous()
    return x * 2


def test_what_the_op_raises_on_is_pinned_and_marked():
    text, failures = captured(one_contiguous_square, double, calls_with([(1, 12, 12)]))
    assert (failures, "make.tensor(1, rows, rows, contiguous=True)" in text) == ([], True), text
    assert text.count("otherwise the op raises") == 2


def product(x, y):
    return x @ y


def scores(x, y):
    return x @ y.mT


def scores_of_as_many_keys(x, y):
    return x @ y.mT * (len(x) == len(y))


def test_sizes_that_were_equal_by_chance_are_parted():
    text, failures = captured(product, product, calls_with([(9, 9), (9, 9)]))
    assert (failures, text.count("kg.size(")) == ([], 3), text
    calls = calls_with([(9, 6), (9, 6)], [(20, 7), (20, 7)])
    text, failures = captured(scores_of_as_many_keys, scores, calls)
    assert (failures, text.count("kg.size(")) == (["mismatch"], 3), text


def double_with_scratch(x, y):
    return x * 2 if len(y) >= len(x) else x


def double_without_scratch(x, y):
    return x * 2


def test_a_tensor_that_the_reference_ignores_keeps_the_size_that_it_shared():
    calls = calls_with([(9,), (9,)], [(20,), (20,)])
    text, failures = captured(double_with_scratch, double_without_scratch, calls)
    assert (failures, text.count("kg.size(")) == ([], 1), text


def pick(w, ids, experts):
    return w[ids.long()]


def test_the_count_of_experts_does_not_follow_from_top_k():
    torch.manual_seed(0)
    calls = []
    for tokens, width, experts, top in [(1, 64, 8, 2), (33, 128, 8, 2), (20, 96, 4, 1)]:
        ids = torch.rand(tokens, experts).topk(top).indices.int()
        calls.append({"w": torch.randn(experts, width), "ids": ids, "experts": experts})
    text, failures = captured(pick, pick, calls)
    assert (failures, text.count("kg.size("), "4 *" in text) == ([], 4, False), text
    assert "low=0, high=experts" in text


def rows_of(ids, w):
    return w[ids]


@pytest.mark.parametrize("tokens", [7, 8])
def test_ids_that_lay_below_the_count_of_tokens_by_chance_do_not_limit_it(tokens):
    call = {"ids": torch.arange(tokens).clamp(1, 6), "w": calls_with([(8, 64)])[0]["x"]}
    text, failures = captured(rows_of, rows_of, [call])
    assert (failures, "high=w_rows" in text, "where" in text) == ([], True, False), text


def gated(x, y):
    return x[:, : x.shape[1] // 2] * x[:, x.shape[1] // 2 :] * y


def scaled_in_blocks(x, y):
    return x * y.repeat_interleave(32)[: x.shape[1]]


@pytest.mark.parametrize(
    ("op", "shapes", "code"),
    [
        (gated, [[(5, 20), (10,)], [(7, 48), (24,)]], "make.tensor(rows, 2 * y_n)"),
        (scaled_in_blocks, [[(5, 128), (4,)], [(7, 320), (10,)]], "((cols + 31) // 32)"),
    ],
)
def test_a_size_follows_others_if_the_op_raises_otherwise(op, shapes, code):
    text, failures = captured(op, op, calls_with(*shapes))
    assert (failures, code in text) == ([], True), text


def last_page(x, table, lengths):
    pages = table.gather(1, ((lengths[:, None] - 1) // 4).clamp(0, table.shape[1] - 1))
    return x[pages[:, 0] % len(x)]


def last_page_unless_it_pads(x, table, lengths):
    is_padding = table.gather(1, ((lengths[:, None] - 1) // 4).clamp(0, table.shape[1] - 1)) < 0
    return last_page(x, table, lengths) + is_padding


def test_a_wrong_result_on_generated_integers_stays_a_finding():
    [call] = calls_with([(9, 32)])
    call["table"] = torch.tensor([[5, -1, -1, -1, -1], [2, 7, 0, -1, -1], [4, 1, -1, -1, -1]] * 2)
    call["lengths"] = torch.tensor([3, 11, 8, 1, 12, 5])
    text, failures = captured(last_page_unless_it_pads, last_page, [call])
    assert (failures, "Pinned to one call" in text) == (["mismatch"], False), text
