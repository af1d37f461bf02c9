"""Replaying a captured step, on a GPU and through a stand-in on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dualkern as dk
from dualkern import graphs
from dualkern.sampling.program import Program
from tests.fused.networks import unet
from tests.helpers import SCHEDULE, SmallNet, assert_all_near, leaves, random_images


class Recording:
    """Like a CUDA graph, repeats ops on the memory they first saw, with no Python in between."""

    def __init__(self, step, device):
        step()
        self.replay = make_fx(lambda: step())()
        for name, tensor in [*self.replay.named_parameters(), *self.replay.named_buffers()]:
            delattr(self.replay, name)
            setattr(self.replay, name, tensor.detach())  # `p.data = ...` must not reach it


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    if request.param == "cuda":
        yield "cuda"
        return
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs, "capture", Recording)
    with dk.use_backend("reference"):  # a recording sees torch's ops only
        yield "cpu"


@pytest.fixture
def captures(where, monkeypatch):
    made, real = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *a: made.append(1) or real(*a))
    return made


def pair(where, net=None, **options):
    """A sampler that replays, and an eager one on the same model."""
    model = dk.Denoiser(net or SmallNet(), SCHEDULE, shape=(3, 4, 8), clip=2.0)
    options = {"steps": 3, "device": where, "compile": False} | options
    return dk.Sampler(model, graph=True, **options), dk.Sampler(model, graph=False, **options)


@pytest.mark.parametrize("solver", ["ddim", "ddpm", "dpmpp-2m", "unipc"])
def test_one_capture_serves_every_batch_and_call(where, captures, solver):
    replayed, eager = pair(where, solver=solver)
    first = replayed.sample(10, batch_size=4)
    kept = first.clone()
    torch.testing.assert_close(replayed.sample(4, seed=1), eager.sample(4, seed=1))
    torch.testing.assert_close(first, eager.sample(10, batch_size=1))
    assert torch.equal(first, kept) and len(first.unique(dim=0)) == 10 and len(captures) == 1


def test_a_tables_own_adapter_runs_in_the_one_graph(where, captures):
    model = dk.upgrade(dk.Denoiser(unet(), SCHEDULE, "epsilon", (3, 8, 8), clip=1.0), num=4)
    table = dk.tune(model, 2, num=4, trials=1, rounds=0)[2]
    before = dk.Sampler(model, 2, device=where, compile=False, graph=False).sample(2)
    adapter = {name: x.cpu() + 0.05 for name, x in model.net.adapter.state_dict().items()}
    model.tables[2] = replace(table, adapter=adapter)
    captures.clear()
    replayed, eager = (dk.Sampler(model, 2, compile=False, graph=g) for g in (True, False))
    for seed in (1, 0):
        torch.testing.assert_close(images := replayed.sample(2, seed), eager.sample(2, seed))
    assert len(captures) == 1 and (images - before).abs().max() > 0.01


def test_a_result_is_not_overwritten_and_nan_does_not_linger(where):
    replayed, eager = pair(where, solver="dpmpp-2m")
    x_T = random_images(device=where)[1]
    poisoned = replayed(torch.full_like(x_T, torch.nan))
    torch.testing.assert_close(replayed(x_T), eager(x_T))
    assert poisoned.isnan().all()


def test_a_learned_variance_follows_each_steps_length(where):
    model = dk.Denoiser(SmallNet(10), SCHEDULE, shape=(3, 4, 8), clip=2.0, learned_variance=True)
    replayed, eager = (
        dk.Sampler(model, 3, "ddpm", device=where, compile=False, graph=graph).sample(2)
        for graph in (True, False)
    )
    torch.testing.assert_close(replayed, eager)


def test_noise_is_fresh_at_each_call(where):
    replayed, _ = pair(where, eta=1.0)
    x_T = random_images(device=where)[1]
    assert not torch.equal(replayed(x_T), replayed(x_T))


def test_conditioning_and_guidance_are_read_at_each_call(where, captures):
    replayed, eager = pair(where)
    x_T = random_images(device=where)[1]
    for label, guidance in [(0.5, 2.0), (-1.0, 3.0)]:
        branches = [{"label": torch.full((2,), value)} for value in (label, label / 2)]
        arguments = x_T, *branches, guidance
        torch.testing.assert_close(replayed(*arguments), eager(*arguments))
    assert len(captures) == 1
    for label in (0.5, -1.0):  # a plain number is part of the graph
        torch.testing.assert_close(replayed(x_T, {"label": label}), eager(x_T, {"label": label}))


def optimizer_step(net):
    for parameter in net.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(net.parameters(), 0.1, fused=True).step()


CHANGES = {
    "copy": lambda net: net.mix.weight.data.copy_(net.mix.weight.data * 2),
    "optimizer": optimizer_step,
    "assign": lambda net: net.load_state_dict(
        {name: x * 2 for name, x in net.state_dict().items()}, assign=True
    ),
    "dtype": lambda net: net.to(torch.bfloat16),
    "hook": lambda net: net.register_forward_hook(lambda module, inputs, out: out / 2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_weights_never_go_stale(where, change):
    replayed, eager = pair(where)
    before = replayed.sample(2)
    change(replayed.model.net)
    torch.testing.assert_close(replayed.sample(2), eager.sample(2))
    assert not torch.equal(replayed.sample(2), before)


def test_what_a_function_closes_over_never_goes_stale(where, captures):
    net = SmallNet().to(where)
    replayed, eager = pair(where, lambda x, t: net(x, t))
    replayed.sample(6, batch_size=2)
    assert len(captures) == 1
    CHANGES["assign"](net)
    torch.testing.assert_close(replayed.sample(2), eager.sample(2))


def test_a_network_that_cannot_be_captured_runs_eagerly_with_one_warning(where):
    net = SmallNet().to(where)
    forced, eager = pair(where, lambda x, t: net(x, t) * (0.5 if t[0] > 500 else 1.0))
    with pytest.raises(RuntimeError):
        forced.sample(2)
    automatic = dk.Sampler(eager.model, 3, device=where, compile=False)
    with pytest.warns(UserWarning, match="without a CUDA graph") as caught:
        images = [automatic.sample(2) for _ in range(2)]
    assert sum("CUDA graph" in str(warning.message) for warning in caught) == 1
    torch.testing.assert_close(images[1], eager.sample(2))


@pytest.mark.gpu
def test_torch_is_usable_after_a_capture_that_broke_off():
    class Net(SmallNet):
        def forward(self, x, t):
            if torch.cuda.is_current_stream_capturing():
                x.sum().item()
            return super().forward(x, t)

    replayed, eager = pair("cuda", Net(), eta=1.0)
    x_T, images = random_images(device="cuda")[1], []
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        for sampler in (dk.Sampler(eager.model, 3, eta=1.0), eager):
            torch.manual_seed(0)
            images.append(sampler(x_T))  # draws from the default generator
    torch.testing.assert_close(*images)
    torch.cuda.empty_cache()
    replayed, eager = pair("cuda")
    torch.testing.assert_close(replayed.sample(2), eager.sample(2))


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)]
        assert all(x.is_meta for x in tensors), f"{function} touches the host"
        return result


def test_the_captured_region_never_touches_the_host(monkeypatch):
    steps, step = [], Program.step

    def watched(program):
        with NoHostTensors():
            steps.append(step(program))

    monkeypatch.setattr(Program, "step", watched)
    model, label = dk.load().to("meta"), {"class_labels": None}
    for solver in ("ddpm", "dpmpp-2m"):
        dk.Sampler(model, 2, solver)(torch.empty(2, 1, 28, 28, device="meta"), label, label, 2.0)
    assert len(steps) == 4


def ops_with_gradients(out, x, noise, z, t):
    x_prev, loss = dk.dual_step_loss(out, x, noise, t, t - 9, SCHEDULE, 1.0, z, (1, 1, t))
    step = dk.dual_step(out, dk.q_sample(x, noise, t, SCHEDULE), 500, 400, SCHEDULE)
    return x_prev, step, loss.total, *torch.autograd.grad(loss.total + step.sum(), out)


def test_the_ops_never_touch_the_host():
    tensors, t = leaves(random_images(device="meta")), torch.tensor([40, 700], device="meta")
    ops_with_gradients(*tensors, t)  # copies the schedule to the device
    with NoHostTensors():
        assert ops_with_gradients(*tensors, t)[-1].shape == tensors[0].shape


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_the_ops_replay_on_new_inputs(backend):
    tensors, t = random_images(device="cuda"), torch.tensor([40, 700], device="cuda")
    results = []

    def step():
        results[:] = [x.detach() for x in ops_with_gradients(*leaves(tensors), t)]

    with dk.use_backend(backend):
        graph = graphs.capture(step, t.device)
        for tensor, new in zip(tensors, random_images(seed=1), strict=True):
            tensor.copy_(new)
        t += 100
        for result in results:
            result.fill_(torch.nan)
        graph.replay()
        assert_all_near(results, ops_with_gradients(*leaves(tensors), t))


@pytest.mark.gpu
@pytest.mark.parametrize("t", [torch.tensor(40), torch.tensor([40, 40])], ids=["one", "each"])
def test_host_timesteps_beside_device_images(t):
    out, x, noise, _ = random_images(device="cuda")
    wanted = dk.dual_loss(out, x, noise, 40, SCHEDULE)
    assert_all_near(dk.dual_loss(out, x, noise, t, SCHEDULE), wanted)
    with pytest.raises(ValueError, match="t must be from 0 to 999"):
        dk.dual_loss(out, x, noise, t + 1000, SCHEDULE)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_device_that_is_not_the_current_one(backend):
    with dk.use_backend(backend):
        first, second = (
            dk.dual_x0(*random_images(device=f"cuda:{i}")[:2], 9, SCHEDULE).cpu() for i in (0, 1)
        )
    assert torch.equal(first, second) and torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::dualkern.backends.FallbackWarning")
def test_the_default_model_captures_in_bounded_memory():
    wanted = dk.Sampler(dk.load(), 10, device="cuda", fuse=False, graph=False).sample(4)
    model, peaks = dk.load().cuda(), []
    assert (dk.Sampler(model, 10).sample(4) - wanted).norm() / wanted.norm() < 1e-2  # TF32
    for steps in (10, 1000):
        torch.cuda.reset_peak_memory_stats()
        assert dk.Sampler(model, steps, "ddpm").sample(4).isfinite().all()
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] < peaks[0] + 2**20


def test_autocast_keeps_no_copy_of_the_weights(where):
    class Net(torch.nn.Conv2d):
        def forward(self, x, t):
            return super().forward(x)

    net = Net(3, 7, 1)
    replayed, eager = pair(where, net, dtype=torch.bfloat16)
    before = replayed.sample(2)
    net.weight.data.mul_(2)
    assert not torch.equal(replayed.sample(2), before)
    torch.testing.assert_close(replayed.sample(2), eager.sample(2))


@pytest.mark.gpu
def test_another_thread_may_use_the_gpu_during_a_capture():
    class Net(SmallNet):
        def forward(self, x, t):
            with ThreadPoolExecutor() as loader:
                loader.submit(lambda: torch.ones(1 << 20).pin_memory()).result()
                if not torch.cuda.is_current_stream_capturing():
                    loader.submit(lambda: torch.ones(1, device="cuda").item()).result()
            return super().forward(x, t)

    replayed, eager = pair("cuda", Net())
    torch.testing.assert_close(replayed.sample(2), eager.sample(2))
