"""The sampler's fused forward, against diffusers' own."""

import copy

import pytest
import torch

import dualkern as dk
from dualkern.models import fused
from dualkern.sampling.network import Network
from tests.fused.networks import CONFIGS, PARTLY_FUSED, error, labels_for, unet
from tests.helpers import SCHEDULE

TIMESTEPS = [900, 400, 3]


def denoiser(network):
    return dk.Denoiser(network, SCHEDULE, "epsilon", (3, 8, 8), clip=1.0)


def one_call(network, x, dtype=None, fuse=True, compile=False):
    caller = Network(denoiser(network), TIMESTEPS, dtype, compile, fuse)
    t = torch.tensor(TIMESTEPS, device=x.device)[torch.arange(len(x)) % 3]
    with caller.running(x):
        caller(torch.zeros_like(x), t.flip(0), **labels_for(network, len(x), x.device))
        return caller(x, t, **labels_for(network, len(x), x.device))


def exactly(network, x):
    with dk.use_backend("reference"):
        return one_call(copy.deepcopy(network).double(), x.double(), fuse=False)


@pytest.mark.parametrize("name", CONFIGS | PARTLY_FUSED)
def test_configurations(name, quick_device):
    network, x = unet(name).to(quick_device), torch.randn(3, 3, 12, 20, device=quick_device)
    assert fused.can_fuse_whole(network) == (name in CONFIGS)
    assert error(one_call(network, x), one_call(network, x, fuse=False)) < 1e-5


@pytest.mark.parametrize("shape", [(1, 2, 2), (2, 2, 70), (1, 38, 6), (1, 72, 68), (37, 26, 22)])
def test_sizes_that_do_not_divide_into_tiles(shape, quick_device):
    network = unet("ddpm").to(quick_device)
    x = torch.randn(shape[0], 3, *shape[1:], device=quick_device)
    assert error(one_call(network, x), one_call(network, x, fuse=False)) < 1e-5


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton runs on the GPU itself")
def test_in_tritons_interpreter():
    pytest.importorskip("triton")
    network, x = unet("scale_shift"), torch.randn(1, 3, 4, 4)
    with dk.use_backend("triton"):
        assert error(one_call(network, x), exactly(network, x)) < 1e-5


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_errs_at_most_twice_as_much_as_torch(dtype, stored, quick_device):
    network, x = unet().to(quick_device), torch.randn(3, 3, 8, 8, device=quick_device)
    wanted = exactly(network, x)
    network = network.to(dtype) if stored else network
    ours, plain = one_call(network, x, dtype), one_call(network, x, dtype, fuse=False)
    assert ours.dtype is plain.dtype is dtype
    assert error(ours, wanted) < 2 * error(plain, wanted)


@pytest.mark.parametrize("name", ["plain", "classes"])
def test_it_traces_as_one_graph(name, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda model, **_: compile(model, backend="aot_eager", fullgraph=True)
    )
    network, x = unet(name), torch.randn(2, 3, 8, 8)
    compiled = one_call(network, x, torch.bfloat16, compile=True)
    assert torch.equal(compiled, one_call(network, x, torch.bfloat16))


def test_an_image_is_the_same_in_any_batch_and_on_any_threads():
    sampler, threads = dk.Sampler(denoiser(unet()), 2), torch.get_num_threads()
    x = torch.randn(5, 3, 24, 24)
    together = sampler(x)
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            assert torch.equal(sampler(x), together)
            assert torch.equal(sampler(x[3:4]), together[3:4])
    finally:
        torch.set_num_threads(threads)


def _copy_in_place(network):
    for weight in network.parameters():
        weight.data.copy_(weight * 1.1)


def _step_a_fused_optimizer(network):
    for weight in network.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.Adam(network.parameters(), 0.01, fused=True).step()


def _assign(network):
    network.load_state_dict({k: v * 0.9 for k, v in network.state_dict().items()}, assign=True)


def _hook(network):
    network.mid_block.resnets[0].conv1.register_forward_hook(lambda _, __, out: out.relu())


def _replace_a_layer(network):
    network.conv_in = torch.nn.Conv2d(3, 16, 3, padding=1).to(network.device)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(
    "change", [_copy_in_place, _step_a_fused_optimizer, _assign, _hook, _replace_a_layer]
)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_nothing_goes_stale(change, dtype, where):
    model, x = denoiser(unet("ddpm").to(where)), torch.randn(2, 3, 16, 16, device=where)
    sampler = dk.Sampler(model, 2, dtype=dtype, compile=False)
    before = sampler(x)
    change(model.net)
    after = sampler(x)
    assert not torch.equal(after, before)
    assert torch.equal(after, dk.Sampler(model, 2, dtype=dtype, compile=False, graph=False)(x))


@pytest.mark.gpu
def test_a_graph_follows_torchs_tf32_setting(monkeypatch):
    model, x = denoiser(unet("ddpm").cuda()), torch.randn(2, 3, 16, 16, device="cuda")
    sampler = dk.Sampler(model, 1, "ddim", "leading", clip=None, graph=True)
    exact = sampler(x)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert 0 < error(sampler(x), exact) < 1e-4
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert torch.equal(sampler(x), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ddpm", "classes", "mish"])
def test_compiled_inside_a_graph(name):
    model, x = denoiser(unet(name).cuda()), torch.randn(2, 3, 16, 16, device="cuda")
    options, cond = (3, "ddim", "leading"), labels_for(model.net, 2)
    fast = dk.Sampler(model, *options, compile=True, graph=True)
    plain = dk.Sampler(model, *options, compile=False, graph=False, fuse=False)
    fast(-x, cond)
    assert error(fast(x, cond), plain(x, cond)) < 1e-4


def test_the_model_is_left_as_it_was():
    network = unet("mish").train()
    kinds = [type(module) for module in network.modules()]
    dk.Sampler(denoiser(network), 1).sample(1)
    assert [type(module) for module in network.modules()] == kinds
    assert all(module.training for module in network.modules())


def test_guidance_between_classes():
    model = denoiser(unet("classes"))
    given = {"class_labels": torch.tensor([0, 1])}, {"class_labels": torch.tensor([4, 4])}, 2.0
    x = torch.randn(2, 3, 8, 8)
    ours, plain = (
        dk.Sampler(model, 3, "ddim", "leading", fuse=f)(x, *given) for f in (True, False)
    )
    assert error(ours, plain) < 1e-4


def test_not_a_number_spreads_to_its_own_image_only():
    x = torch.randn(2, 3, 8, 8)
    x[0, 0, 0, 0] = torch.nan
    out = one_call(unet(), x)
    assert out[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 3, 8, 7), "multiples of 2; got 8×7"), ((1, 4, 8, 8), r"shape \(B, 3, H, W\)")],
)
def test_a_size_that_the_network_cannot_take(shape, message):
    with pytest.raises(ValueError, match=message):
        dk.Sampler(denoiser(unet()), 1)(torch.zeros(shape))


def test_missing_labels():
    with pytest.raises(ValueError, match="needs class_labels"):
        dk.Sampler(denoiser(unet("classes")), 1).sample(1)
