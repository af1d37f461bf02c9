"""The ops behave as torch's own do."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import dualkern as dk
from tests.helpers import SCHEDULE, assert_all_near, assert_near, exact, leaves, random_images

T = torch.tensor([40, 700])
CALLS = {
    "q_sample": lambda out, x, noise, z, t: dk.q_sample(x, noise, t, SCHEDULE),
    "dual_x0": lambda out, x, noise, z, t: dk.dual_x0(out, x, t, SCHEDULE, clip=1.0),
    "dual_step": lambda out, x, noise, z, t: dk.dual_step(out, x, t, t - 9, SCHEDULE, 0.5, z),
    "ddim_step": lambda out, x, noise, z, t: dk.ddim_step(noise, x, t, 3, SCHEDULE, "v_prediction"),
    "heads": lambda out, x, noise, z, t: dk.dual_x0(dk.Heads(noise, z, out[:, :1]), x, t, SCHEDULE),
    # L_μ stops gradients on purpose, so finite differences agree with it for the gate alone.
    "dual_loss": lambda out, x, noise, z, t: (
        dk.dual_loss(out, x, noise, t, SCHEDULE, (1, 2, 0), mask=z.detach()[:, 0] > 0).total
    ),
    "dual_step_loss": lambda out, x, noise, z, t: dk.dual_step_loss(
        out, x, noise, t, t - 9, SCHEDULE, 0.5, z, reduction="none"
    )[0],
}
each_op = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
each_device = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, args))
        return function(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def with_gradients(function, tensors, t=T):
    tensors = leaves(tensors)
    result = function(*tensors, t)
    return [result, *torch.autograd.grad(result.square().sum(), tensors, materialize_grads=True)]


def all_ops(*arguments):
    return sum(call(*arguments).mean() for call in CALLS.values())


@each_op
def test_gradcheck(call):
    tensors = exact(random_images((2, 2, 3)))
    checks = {"check_forward_ad": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(lambda *x: call(*x, T), tensors, **checks)
    assert torch.autograd.gradgradcheck(lambda *x: call(*x, T), tensors, fast_mode=True)


def test_gradcheck_of_the_gate_and_of_learned_weights():
    out, x, noise, _ = random_images((2, 2, 3), dtype=torch.float64)
    gate, weight = leaves([out[:, 4:], torch.tensor([2e3, 3e5], dtype=torch.float64)])

    def total(gate, weight):
        heads = dk.Heads(out[:, :2], out[:, 2:4], gate)
        return dk.dual_loss(heads, x, noise, T, SCHEDULE, (1, 1, weight)).total

    assert torch.autograd.gradcheck(total, (gate, weight))
    assert_near(total(gate, weight), total(gate, weight.detach()))


@each_device
@each_op
def test_opcheck(call, where):
    with Recorder() as recorder:
        with_gradients(call, random_images(device=where), T.to(where))
    ours = [(op, args) for op, args in recorder.calls if op.namespace == "dualkern"]
    assert [op.name() for op, _ in ours] == ["dualkern::fused", "dualkern::fused_backward"]
    for (op, args), differentiable in zip(ours, (True, False), strict=True):
        fresh = [
            x.detach().requires_grad_(differentiable and i < 6) if torch.is_tensor(x) else x
            for i, x in enumerate(args)
        ]
        torch.library.opcheck(op, tuple(fresh))


@each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole(dynamic, where):
    backend = "aot_eager" if dynamic else "inductor"
    compiled = torch.compile(all_ops, fullgraph=True, dynamic=dynamic, backend=backend)
    out, *images = random_images(device=where)
    tensors, t = [out.to(memory_format=torch.channels_last), *images], T.to(where)
    assert_all_near(with_gradients(compiled, tensors, t), with_gradients(all_ops, tensors, t))


def test_integer_timesteps_do_not_recompile():
    out, x, _, _ = random_images()
    counter = CompileCounter()
    step = torch.compile(dk.dual_step, fullgraph=True, backend=counter)
    for t in range(900, 100, -100):
        assert torch.equal(
            step(out, x, t, t - 50, SCHEDULE), dk.dual_step(out, x, t, t - 50, SCHEDULE)
        )
    assert counter.frame_count <= 2
    with pytest.raises(ValueError, match="t must be from 0 to 999"):
        step(out, x, 1000, 50, SCHEDULE)


def test_a_compiled_function_follows_its_schedule_and_the_backend():
    _, x, noise, _ = random_images()
    noised = torch.compile(dk.q_sample, fullgraph=True, backend="aot_eager")
    for schedule in (SCHEDULE, dk.Schedule.cosine()):
        assert torch.equal(noised(x, noise, T, schedule), dk.q_sample(x, noise, T, schedule))
    with dk.use_backend("cuda"), pytest.raises(RuntimeError, match="not available"):
        noised(x, noise, T, SCHEDULE)


def test_the_schedule_reaches_a_device_outside_the_compiled_graph():
    _, x, noise, _ = random_images(device="meta")
    graphs = []
    noised = torch.compile(
        dk.q_sample, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for schedule in (dk.Schedule.linear(), dk.Schedule.cosine(20)):
        assert noised(x, noise, 5, schedule).is_meta
        assert x.device in schedule._copies
    calls = [node.target for graph in graphs for node in graph.graph.nodes if "call" in node.op]
    assert "to" not in calls and torch.ops.dualkern.fused in calls


@each_op
def test_fake_tensors_and_tracing(call):
    tensors = random_images()
    wanted = call(*tensors, T)
    with FakeTensorMode() as mode:
        fake = call(*map(mode.from_tensor, (*tensors, T)))
    assert (fake.shape, fake.dtype) == (wanted.shape, wanted.dtype)
    traced = make_fx(call)(*random_images(seed=1), T + 1)
    assert torch.equal(traced(*tensors, T), wanted)


@each_op
def test_function_transforms(call):
    tensors = random_images()
    found = torch.func.grad(lambda *x: call(*x, T).square().sum(), (0, 1, 2, 3))(*tensors)
    assert_all_near(found, with_gradients(call, tensors)[1:])
    stacked = [torch.stack([x, x / 2]) for x in tensors]
    mapped = torch.vmap(call)(*stacked, torch.stack([T, T + 1]))
    assert_near(mapped[1], call(*(x / 2 for x in tensors), T + 1))


def test_second_derivatives_in_float32():
    def penalty(out, x, noise, z, t):
        (slope,) = torch.autograd.grad(all_ops(out, x, noise, z, t), out, create_graph=True)
        return slope

    tensors = random_images()
    assert_near(with_gradients(penalty, tensors)[1], with_gradients(penalty, exact(tensors))[1])


def test_checkpointing_and_offloading():
    tensors = random_images()
    wanted = with_gradients(all_ops, tensors)
    found = with_gradients(lambda *x: checkpoint(all_ops, *x, use_reentrant=False), tensors)
    assert_all_near(found, wanted)

    def relaid(x):
        return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, relaid):
        assert_all_near(with_gradients(all_ops, tensors), wanted)


@each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_a_gradient_scaler(dtype, where):
    _, x, noise, _ = random_images(device=where)
    net, scaler = torch.nn.Conv2d(3, 7, 1).to(where), torch.amp.GradScaler(where, 1024.0)
    with torch.autocast(where, dtype):
        out = net(dk.q_sample(x, noise, 500, SCHEDULE))
        loss = dk.dual_loss(out, x, noise, 500, SCHEDULE)
        assert dk.dual_step(out, x, 500, 400, SCHEDULE).dtype == loss.total.dtype == torch.float32
    assert out.dtype == dtype
    out.retain_grad()
    scaler.scale(loss.total).backward()
    wide = exact([out, x, noise])
    assert_near(
        out.grad, *torch.autograd.grad(1024 * dk.dual_loss(*wide, 500, SCHEDULE).total, wide[0])
    )


def test_a_loss_can_be_scaled_in_place_and_changed_inputs_are_noticed():
    out, x, noise, _ = random_images()
    total = dk.dual_loss(out.requires_grad_(), x, noise, T, SCHEDULE).total
    (wanted,) = torch.autograd.grad(total, out, retain_graph=True)
    total /= 4
    assert_near(torch.autograd.grad(total, out, retain_graph=True)[0], wanted / 4)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_a_schedule_made_in_inference_mode_can_train():
    out, x, noise, _ = random_images()
    with torch.inference_mode():
        schedule = dk.Schedule.linear()
        dk.dual_loss(out, x, noise, 5, schedule)
    dk.dual_loss(out.requires_grad_(), x, noise, 5, schedule).total.backward()
    assert out.grad.any()


@each_op
def test_no_temporaries(call):
    tensors = leaves(random_images((2, 3, 64, 64)))
    result = call(*tensors, T)
    with torch.profiler.profile(profile_memory=True) as profile:
        call(*tensors, T)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    mask_and_terms = 2 * 64 * 64 + 64
    assert allocated <= result.nbytes + mask_and_terms
