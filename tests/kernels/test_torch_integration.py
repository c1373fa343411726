"""What every kernel promises beyond its values, which the suites check."""

import pytest
import torch
from kernel_calls import HIDDEN, OPS, adamw_arguments, arguments, randn, with_gradients
from torch._dynamo.testing import CompileCounterWithBackend

from kernelgauge import bridge, kernels, reference
from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.measure.costs.trace import Tracer
from kernelgauge.workers.modules import load
from kernelgauge.workers.targets import discover

MATRIX_OPS = ("attention", "linear", "moe", "transformer_layer")


@pytest.fixture(autouse=True)
def _forget_graphs():
    yield
    torch.compiler.reset()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.long
def test_one_compiled_graph_serves_every_token_count(cuda, op):
    function, counter = getattr(kernels, op), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, backend=counter, dynamic=True)
    graphs = []
    for tokens in (5, 19):
        inputs = arguments(op, tokens)
        assert_identical(with_gradients(compiled, inputs), with_gradients(function, inputs))
        graphs.append(counter.frame_count)
    assert 0 < graphs[0] == graphs[1]


def test_adamw_compiles(cuda):
    inputs = adamw_arguments()
    copies = {name: [one.detach().clone() for one in tensors] for name, tensors in inputs.items()}
    torch.compile(kernels.adamw, fullgraph=True, backend="aot_eager")(**inputs, lr=0.1)
    kernels.adamw(**copies, lr=0.1)
    assert_identical(inputs, copies)
    assert inputs["steps"][0] == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: kernels.swiglu(x, x),
        lambda x: kernels.attention(x, x, x),
        lambda x: kernels.rms_norm(x, residual=x)[0],
        lambda x: kernels.layer_norm(x, residual=2 * x)[1],
    ],
)
def test_compiles_with_repeated_arguments_and_unused_results(cuda, function):
    inputs = {"x": randn(1, 2, 5, HIDDEN)}
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(function, inputs))


@pytest.mark.parametrize("op", OPS)
def test_tokens_never_change_which_kernels_are_compiled(op):
    variants = set()
    for tokens in (1, 2, 16, 17, 1000, 4096, 70001):
        with bridge.dry_run() as dry:
            with_gradients(getattr(kernels, op), arguments(op, tokens, torch.bfloat16))
        variants.add(frozenset((one.name, one.specialization) for one in dry.launches))
    assert len(variants) == 1
    assert all(variants)


@pytest.mark.parametrize("op", [*OPS, "adamw", "paged_attention"])
def test_the_host_never_waits(op):
    declared = load(discover([op])[0])
    workload = declared.workloads[0]
    tracer = Tracer(
        DryRunPlan(declared, workload.params, workload.dtypes[0]), lambda *_: None, records=True
    )
    tracer.trace()
    assert tracer.passes
    assert not any(traced.syncs for traced in tracer.passes.values())


@pytest.mark.parametrize("op", [op for op in OPS if op != "fp8_linear"])
@pytest.mark.long
def test_autocast_narrows_matrix_products_only(cuda, op):
    inputs = arguments(op)
    with torch.autocast("cuda", torch.float16):
        actual = with_gradients(getattr(kernels, op), inputs)
    expected = with_gradients(getattr(reference, op), inputs)

    narrowed = op in ("attention", "linear", "moe")
    assert actual[0].dtype == (torch.float16 if narrowed else torch.float32)
    assert all(gradient.dtype == torch.float32 for gradient in actual[1:])
    errors = [(a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]
    assert (1e-5 < errors[0] < 5e-3) if op in MATRIX_OPS else errors[0] < 1e-5
    assert errors[1] < 0.05


def test_norms_take_wide_parameters_and_a_wide_residual(cuda):
    inputs = arguments("layer_norm") | {"x": randn(2, 5, HIDDEN, dtype=torch.bfloat16)}
    for residual in (None, inputs["residual"]):
        inputs["residual"] = residual
        actual = with_gradients(kernels.layer_norm, inputs)
        torch.testing.assert_close(actual, with_gradients(reference.layer_norm, inputs))


@pytest.mark.parametrize("op", ["attention", "linear", "moe"])
def test_float32_products_are_tf32_only_when_torch_allows_it(cuda, op):
    inputs = arguments(op)
    exact = getattr(reference, op)(**inputs)

    def error():
        return ((getattr(kernels, op)(**inputs) - exact).norm() / exact.norm()).item()

    assert error() < 2e-6
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert 1e-5 < error() < 1e-2
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("op", OPS)
def test_inference_gives_the_same_results(cuda, op):
    inputs, function = arguments(op), getattr(kernels, op)
    with torch.inference_mode():
        actual = function(**inputs)
    assert_identical(actual, function(**inputs))


def test_a_second_derivative_is_refused(cuda):
    x = randn(3, HIDDEN)
    (dx,) = torch.autograd.grad(kernels.softmax(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dx.sum().backward()
