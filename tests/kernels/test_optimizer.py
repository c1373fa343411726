import copy
import io
import sys

import pytest
import torch
from kernel_calls import adamw_arguments, randn

from kernelgauge import bridge, kernels, reference

SHAPES = [(70, 65), (), (0, 3), (9,)]


def parameters(dtype=torch.float32):
    return [randn(*shape, dtype=dtype) for shape in SHAPES]


def clones(params):
    return [param.detach().clone().requires_grad_() for param in params]


def train(optimizers, steps):
    """Step each optimizer with the same gradients. The last parameter often has none."""
    for step in range(steps):
        gradients = [torch.randn(shape, device="cuda") * 10.0 ** (step % 5 - 3) for shape in SHAPES]
        for optimizer in optimizers:
            params = [param for group in optimizer.param_groups for param in group["params"]]
            for param, gradient in zip(params, gradients, strict=True):
                param.grad = gradient.to(param.dtype)
            params[-1].grad = None if step % 3 == 1 else params[-1].grad
            optimizer.step()


def test_200_steps_follow_torch_with_groups_and_a_schedule(cuda):
    ours = parameters()
    theirs, optimizers = clones(ours), []
    for kind, params in ((kernels.AdamW, ours), (torch.optim.AdamW, theirs)):
        groups = [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0, "eps": 1e-3}]
        optimizers.append(kind(groups, lr=1e-2, weight_decay=0.1))
    schedules = [torch.optim.lr_scheduler.StepLR(one, 1, 0.7) for one in optimizers]
    for _ in range(10):
        train(optimizers, 20)
        for schedule in schedules:
            schedule.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    states = [optimizer.state_dict()["state"] for optimizer in optimizers]
    torch.testing.assert_close(*states, check_device=False)


def test_the_two_rules_differ_as_written(cuda):
    # After one step m = (1 - beta1) g and v = (1 - beta2) g ** 2: here 1 and 1.
    for rule, corrected, expected in [
        ("pytorch", True, 4 * 0.75 - 0.5 * 2 / (2 + 1)),
        ("pytorch", False, 4 * 0.75 - 0.5 * 1 / (1 + 1)),
        ("huggingface", True, (4 - 0.5 * 0.5 / 0.5 * 1 / (1 + 1)) * 0.75),
        ("huggingface", False, (4 - 0.5 * 1 / (1 + 1)) * 0.75),
    ]:
        param = torch.tensor([4.0], device="cuda")
        param.grad = torch.tensor([2.0], device="cuda")
        kernels.AdamW(
            [param], 0.5, (0.5, 0.75), 1, 0.5, rule=rule, bias_correction=corrected
        ).step()
        assert param.item() == pytest.approx(expected, rel=1e-6)


def test_a_checkpoint_resumes_exactly_with_float32_state(cuda):
    params = parameters(torch.bfloat16)
    first = kernels.AdamW(params, lr=0.1, rule="huggingface")
    train([first], 3)
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    resumed = clones(params)
    second = kernels.AdamW(resumed)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train([first, second], 3)
    assert second.state[resumed[0]]["exp_avg"].dtype == torch.float32
    torch.testing.assert_close(resumed, params, rtol=0, atol=0)
    torch.testing.assert_close(
        second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "kinds", [(kernels.AdamW, torch.optim.AdamW), (torch.optim.AdamW, kernels.AdamW)]
)
def test_checkpoints_pass_to_and_from_torch(cuda, kinds):
    params = parameters()
    first = kinds[0](params, lr=0.1, weight_decay=0.3)
    train([first], 3)
    resumed = clones(params)
    second = kinds[1](resumed)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train([first, second], 3)
    torch.testing.assert_close(resumed, params)


def test_options_that_it_lacks_are_refused(cuda):
    params = parameters()
    with pytest.raises(ValueError, match="state_dict asks for amsgrad"):
        kernels.AdamW(params).load_state_dict(torch.optim.AdamW(params, amsgrad=True).state_dict())
    with pytest.raises(ValueError, match="params asks for maximize"):
        kernels.AdamW([{"params": params, "maximize": True}])


def test_a_grad_scaler_unscales_and_skips(cuda):
    ours = randn(5)
    (theirs,) = clones([ours])
    optimizer, plain = kernels.AdamW([ours], eps=1.0), torch.optim.AdamW([theirs], eps=1.0)
    scaler = torch.amp.GradScaler("cuda", init_scale=1024.0)
    for factor in (torch.inf, 3.0):
        optimizer.zero_grad()
        scaler.scale((ours * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    theirs.grad = torch.full_like(theirs, 3.0)
    plain.step()
    assert scaler.get_scale() == 512
    assert optimizer.state[ours]["step"] == 1
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-7)


def test_a_step_runs_its_closure_and_invalidates_older_graphs(cuda):
    param = randn(5)
    stale = param.square().sum()

    def closure():
        param.sum().backward()
        return "the loss"

    assert kernels.AdamW([param]).step(closure) == "the loss"
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_mixed_dtypes_and_channels_last_in_one_call(cuda):
    params = [
        randn(2, 3, 4, 5).detach().to(memory_format=torch.channels_last),
        randn(7).detach().half(),
    ]
    copies = [param.to(torch.float32, copy=True) for param in params]
    for param, twin in zip(params, copies, strict=True):
        param.grad = torch.randn_like(param)
        twin.grad = param.grad.float()
    kernels.AdamW(params, lr=0.1).step()
    torch.optim.AdamW(copies, lr=0.1).step()
    torch.testing.assert_close(params, [copies[0], copies[1].half()])


def test_hundreds_of_tensors_each_get_their_own_update(cuda):
    inputs = adamw_arguments([(4200 if at % 50 == 0 else at % 7,) for at in range(300)])
    for at, step in enumerate(inputs["steps"]):
        step += at
    expected = {name: [one.detach().clone() for one in tensors] for name, tensors in inputs.items()}
    kernels.adamw(**inputs, lr=0.1)
    reference.adamw(**expected, lr=0.1)
    torch.testing.assert_close(inputs, expected)


def test_1000_tensors_take_two_launches_and_linear_host_work():
    def calls_and_launches(tensors):
        calls = []
        with bridge.dry_run() as dry:
            inputs = adamw_arguments([(64, 100)] * tensors)
            kernels.adamw(**inputs)
        with bridge.stubbed():
            sys.setprofile(
                lambda frame, event, _: (
                    calls.append(event) if "kernels" in frame.f_code.co_filename else None
                )
            )
            try:
                kernels.adamw(**inputs)
            finally:
                sys.setprofile(None)
        return len(calls), len(dry.launches)

    (few, _), (many, launches) = calls_and_launches(100), calls_and_launches(1000)
    assert launches == 2
    assert few < many <= 10 * few
