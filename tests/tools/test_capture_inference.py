"""What is drafted from calls, with no command run and no declaration tried."""

import inspect

import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.model.case import Case
from kernelgauge.tools.capture import narrowing
from kernelgauge.tools.capture.calling import call_reference
from kernelgauge.tools.capture.draft import Draft
from kernelgauge.tools.capture.inference import Guesses, Inference, alike
from kernelgauge.tools.capture.summary import summarise
from kernelgauge.tools.capture.trying import Trying
from kernelgauge.trial.platform import Platform


def drafted(*calls, related=()):
    torch.manual_seed(0)
    seen = alike([{name: summarise(value)() for name, value in call.items()} for call in calls])
    draft = Draft("op", "", [], len(seen), "abs", "abs")
    Inference(draft, seen, Guesses(related=related)).run()
    return draft, {name: "".join(map(str, parts)) for name, parts in draft.inputs.items()}


def test_sizes_that_move_together_are_one_param_and_the_largest_are_a_workload():
    def call(rows, cols, bias):
        x = torch.randn(rows, 2 * cols, dtype=torch.bfloat16, requires_grad=True)
        return {"x": x, "w": torch.randn(cols), "b": torch.randn(cols) if bias else None, "n": cols}

    calls = call(40, 64, True), call(4000, 1024, False), call(7, 96, True)
    draft, code = drafted(*calls, related=[("x", 1)])
    assert code == {
        "x": "make.tensor(rows, 2 * n, grad=True, contiguous=True)",
        "w": "make.tensor(n, dtype=torch.float32, contiguous=True)",
        "b": "make.tensor(n, dtype=torch.float32, contiguous=True) if with_b else None",
        "n": "n",
    }
    rows, n = (draft.params[name].size for name in ("rows", "n"))
    assert rows.low == n.low == 1 and 1 << 16 < rows.high * 2 * n.high <= 1 << 18
    assert draft.params_of(draft.workloads[0]) == {"rows": 4000, "n": 1024, "with_b": "False"}


def test_evident_ranges_are_carried_over():
    def call(tokens, classes, segments):
        cuts = torch.randint(tokens, (segments - 1,)).sort().values.tolist()
        return {
            "x": torch.randn(tokens, classes),
            "gate": torch.nn.functional.logsigmoid(torch.randn(tokens)),
            "target": torch.randint(classes, (tokens,)).index_fill(0, torch.tensor(0), -100),
            "offsets": torch.tensor([0, *cuts, tokens], dtype=torch.int32),
            "order": torch.randperm(tokens),
        }

    torch.manual_seed(0)
    draft, code = drafted(call(100, 37, 3), call(230, 500, 5))
    assert "high=0" in code["gate"] and "low" not in code["x"]
    assert code["target"].startswith("make.integers(rows, low=0, high=cols).masked_fill(")
    assert draft.variables == {"offsets": "make.offsets(segments, rows)"}
    assert code["offsets"] == "offsets.to(torch.int32)"
    assert code["order"] == "make.indices(rows, rows)"


def test_the_forms_of_one_set_of_segments_agree():
    def call(*lengths):
        lengths = torch.tensor(lengths)
        ends, total = lengths.cumsum(0), int(lengths.sum())
        return {
            "q": torch.randn(total, 16),
            "starts": ends - lengths,
            "lengths": lengths,
            "ends": ends,
            "cu_q": torch.cat([ends[:1] * 0, ends]),
            "cu_k": torch.cat([ends[:1] * 0, ends]),
            "max_len": int(lengths.max()),
            "head": 16,
        }

    draft, code = drafted(call(16, 5, 9), call(16, 16))
    assert draft.variables == {"offsets": "make.offsets(segments, rows)"}
    assert list(code.values())[1:] == [
        *("offsets[:-1]", "offsets.diff()", "offsets[1:]", "offsets", "offsets"),
        *("int(offsets.diff().max())", "head"),
    ]


def test_rising_lengths_of_a_padded_batch_are_no_segments():
    draft, code = drafted({"x": torch.randn(3, 64, 8), "lengths": torch.tensor([17, 33, 64])})
    assert (draft.variables, code["lengths"]) == ({}, "make.integers(batch, low=1, high=rows + 1)")


def test_ids_sorted_by_expert_stay_sorted_and_number_the_tokens_times_topk():
    def call(tokens, topk):
        ids = (torch.arange(tokens * topk) % 5).sort().values
        return {"x": torch.randn(tokens, 9), "w": torch.randn(5, 9), "ids": ids, "topk": topk}

    draft, code = drafted(call(16, 1), call(17, 2), call(32, 3), related=[("ids", 0)])
    assert code["ids"] == "make.integers(rows * topk, low=0, high=w_rows).sort().values"
    assert code["topk"] == "topk" and draft.params["topk"].size


def test_offsets_of_more_segments_than_rows_are_offsets():
    offsets = torch.tensor([0] * 6 + [3] * 6 + [9])
    draft, _ = drafted({"x": torch.randn(9, 7), "offsets": offsets})
    assert draft.variables == {"offsets": "make.offsets(segments, rows)"}


def test_a_size_that_is_sometimes_broadcast_follows_the_other():
    def call(rows, scales):
        return {"x": torch.randn(rows, 9), "scale": torch.randn(scales, 1)}

    draft, code = drafted(call(1, 1), call(33, 33), call(64, 1), related=[("scale", 0)])
    assert code["scale"].startswith("make.tensor(rows if full_scale_rows else 1, 1")
    assert draft.params["full_scale_rows"].values == ["True", "False"]


def test_slots_that_reach_the_batch_by_chance_index_the_cache_and_packed_words_use_all_bits():
    torch.manual_seed(0)
    call = {"x": torch.randn(2, 9), "cache": torch.randn(3, 9), "slots": torch.tensor([1, 2])}
    call["packed"] = torch.randint(2**31 - 1, (9,), dtype=torch.int32)
    _, code = drafted(call)
    assert code["slots"] == "make.integers(rows, low=0, high=cache_rows)"
    assert f"low=0, high={2**31}" in code["packed"]


def test_a_buffer_with_one_more_column_follows_the_size_but_the_first_tensor_does_not():
    _, code = drafted(
        {"x": torch.randn(33, 32), "partials": torch.randn(33, 8, 129), "v": torch.randn(128)},
        related=[("x", 0), ("partials", 0), ("partials", 2)],
    )
    assert code["x"].startswith("make.tensor(rows, cols,") and "v_n + 1" in code["partials"]


def test_a_dtype_that_is_the_cases_unless_it_is_another():
    def call(dtype, cache):
        return {"x": torch.ones(9, dtype=dtype), "cache": torch.ones(9).to(cache or dtype)}

    fp8 = torch.float8_e4m3fn
    draft, code = drafted(call(torch.half, None), call(torch.bfloat16, None), call(torch.half, fp8))
    assert "dtype=cache_dtype or make.dtype" in code["cache"]
    assert draft.params["cache_dtype"].values == ["None", str(fp8)]


def test_a_references_parameter_takes_the_input_with_a_like_name():
    signature = inspect.signature(lambda x, dim, epsilon=0: x)
    code, dropped = call_reference("f", signature, ["x", "eps", "axis"])
    assert (code, dropped) == ("lambda x, eps, axis: f(x=x, dim=axis, epsilon=eps)", [])


def test_what_cannot_be_generalised_is_marked_and_text_stays_text():
    texts = ['it\'s "quoted"\nprint(1)', "plain"]
    draft, _ = drafted(
        *({"x": torch.ones(9), "mode": text, "layer": torch.nn.ReLU()} for text in texts)
    )
    draft.origin = "a command\nraise SystemExit"
    exec(text := draft.text(), scope := {"__name__": "__main__"})
    assert scope["op"].params["mode"] == tuple(texts)
    assert "# EDIT: make a ReLU here." in text and draft.edits


def test_a_count_of_blocks_follows_the_size_and_leaves_it_its_tails():
    def call(cols, block):
        return {"x": torch.randn(5, cols), "scales": torch.randn(5, -(-cols // block))}

    for calls in ((call(100, 4), call(30, 4)), (call(128, 32), call(512, 32))):
        draft, code = drafted(*calls, related=[("scales", 1)])
        assert list(draft.params) == ["rows", "cols"]
    assert code["scales"].startswith("make.tensor(rows, (cols + 31) // 32,")


def test_unit_rows_and_probabilities_stay_so():
    x = torch.randn(9, 16, dtype=torch.bfloat16)
    _, code = drafted({"x": x, "k": torch.nn.functional.normalize(x), "p": x.softmax(-1)})
    assert code["k"].startswith("torch.nn.functional.normalize(make.tensor(rows, cols, ")
    assert code["p"].startswith("torch.softmax(") and code["p"].endswith(".to(make.dtype)")
    assert code["x"].startswith("make.tensor(")


def built(draft, **params):
    scope = {}
    exec(draft.text(), scope)
    return build_sample(scope["op"], Case(params, torch.float32), torch.device("cpu")).steps[0]


def test_triangular_and_symmetric_matrices_stay_so():
    x = torch.randn(3, 8, 8)
    draft, _ = drafted({"a": x.tril(-1), "b": x.triu(), "c": x + x.mT, "d": x})
    a, b, c, d = built(draft, batch=2, rows=5).values()
    assert a.any() and not a.triu().any()
    assert b.diagonal(0, 1, 2).all() and not b.tril(-1).any()
    assert torch.equal(c, c.mT) and d.all() and not torch.equal(d, d.mT)


def test_masks_of_padding_and_of_floats_stay_masks():
    padding, holes = torch.arange(9) < torch.tensor([[4], [9], [1]]), torch.arange(27) % 2
    call = {"x": torch.randn(3, 9), "padding": padding, "holes": holes.view(3, 9).float()}
    draft, code = drafted(call | {"flags": holes.view(3, 9).bool(), "ones": torch.ones(3, 9)})
    inputs = built(draft, rows=6, cols=19)
    rows = inputs["padding"].int()
    assert rows[:, 0].all() and (rows.diff() <= 0).all() and not rows.all()
    assert set(inputs["holes"].unique().tolist()) <= {0.0, 1.0}
    assert code["flags"].startswith("make.integers") and code["ones"].startswith("make.tensor")


def test_a_logarithm_of_either_sign_is_bounded_and_logits_are_not():
    _, code = drafted(dict.fromkeys(["logits", "A_log"], torch.linspace(-1.2, 2.4, 20)))
    assert "low=-3, high=5" in code["A_log"] and "high" not in code["logits"]


def test_a_draft_that_is_still_refused_after_all_narrowings_keeps_to_the_calls(monkeypatch):
    monkeypatch.setattr(narrowing, "_MOST_NARROWINGS", 1)
    draft, _ = drafted({"x": torch.randn(10, 21)}, {"x": torch.randn(14, 15)})
    draft.kernel = draft.reference = "lambda x: x.reshape(210)"
    narrowing.narrow_params(Trying(draft, Platform(torch.device("cpu"), "H100"), lambda: None))
    assert "(rows, cols) in [(10, 21), (14, 15)]" in draft.text()


def test_lengths_that_were_never_zero_are_not_made_so():
    _, code = drafted({"x": torch.randn(3, 64, 8), "lengths": torch.tensor([40, 17, 33])})
    assert code["lengths"] == "make.integers(batch, low=1, high=rows + 1)"


def test_slots_that_repeat_only_a_zero_are_distinct_if_the_op_writes():
    cache, slots = torch.randn(20, 9), torch.tensor([0, 17, 3, 0, 11, 0])
    later = {"cache": summarise(cache), "slots": summarise(slots)}
    cache += 1
    draft = Draft("op", "", [], 1, "abs", "abs")
    Inference(draft, [{name: finish() for name, finish in later.items()}]).run()
    assert draft.inputs["slots"][0] == "make.indices(slots_n, rows, padding=0)"
