"""dk.fuse changes a model's speed and nothing else."""

import copy
import pickle

import pytest
import torch
from diffusers import AutoencoderKL, UNet2DModel
from torch import nn

import dualkern as dk
from dualkern.models.fused import blocks
from tests.fused.networks import CONFIGS, PARTLY_FUSED, error, labels_for, shaken, text_unet, unet


def result_and_gradients(network, x, *arguments, **keywords):
    x = x.detach().requires_grad_()
    torch.manual_seed(1)
    out = network(x, *arguments, **keywords).sample
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    upstream = torch.linspace(-1, 2, out.numel(), device=out.device).view(out.shape).sin()
    by_x, *by_weights = torch.autograd.grad(out, (x, *weights), upstream, materialize_grads=True)
    with torch.no_grad():
        inference = network(x, *arguments, **keywords).sample
    return out, inference, by_x, torch.cat([grad.flatten() for grad in by_weights])


def assert_same(plain, fused, *arguments, **keywords):
    wanted = result_and_gradients(plain, *arguments, **keywords)
    found = result_and_gradients(fused, *arguments, **keywords)
    assert found[0].is_contiguous() or not wanted[0].is_contiguous()
    assert max(map(error, found, wanted)) < 2e-5


def twins(network):
    return network, dk.fuse(copy.deepcopy(network))


def inputs(device="cpu", channels=3):
    return torch.randn(2, channels, 10, 12, device=device), torch.tensor([7, 800], device=device)


@pytest.mark.parametrize("name", CONFIGS | PARTLY_FUSED)
def test_results_and_gradients(name, quick_device):
    plain, fused = twins(unet(name).to(quick_device))
    assert_same(plain, fused, *inputs(quick_device), **labels_for(plain, 2, quick_device))


@pytest.mark.parametrize("size", [(8, 8), (7, 9)])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("linear", [False, True])
def test_a_text_to_image_unet(size, masked, linear, quick_device):
    plain, fused = twins(text_unet(use_linear_projection=linear).to(quick_device))
    x, text = (torch.randn(shape, device=quick_device) for shape in ((2, 4, *size), (2, 5, 24)))
    mask = torch.tensor([[1, 1, 1, 0, 0]] * 2, device=quick_device) if masked else None
    assert_same(plain, fused, x, 500, text, encoder_attention_mask=mask)


def test_small_blocks_are_left_to_diffusers_beside_large_ones(monkeypatch):
    monkeypatch.undo()
    plain, fused = twins(unet())
    with torch.no_grad():
        small = torch.randn(1, 3, 4, 4)
        assert torch.equal(fused(small, 5).sample, plain(small, 5).sample)
    assert_same(plain, fused, torch.randn(1, 3, 32, 32), 5)


def test_an_autoencoder():
    kinds = ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2
    vae = shaken(AutoencoderKL(3, 3, *kinds, block_out_channels=(16, 32), norm_num_groups=8))
    assert_same(*twins(vae), inputs()[0])


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        torch.manual_seed(2)
        self.base = base
        self.update = nn.Sequential(nn.Linear(32, 2), nn.Linear(2, 32))
        self.weight, self.bias = base.weight, base.bias  # as PEFT's layers show them

    def forward(self, x):
        return self.base(x) + self.update(x)


def _add_low_rank(block):
    block.attentions[0].to_v = LowRank(block.attentions[0].to_v)


EDITS = {
    "lora": _add_low_rank,
    "hook": lambda b: b.resnets[0].norm2.register_forward_hook(lambda _, __, out: -out),
    "pre_hook": lambda b: b.resnets[1].conv1.register_forward_pre_hook(lambda _, x: x[0] * x[0]),
    "block_hook": lambda b: b.resnets[0].register_forward_hook(lambda _, __, out: 2 * out),
    "backward_hook": lambda b: b.resnets[0].conv2.register_full_backward_hook(
        lambda _, grad, __: (5 * grad[0],)
    ),
    "patched_forward": lambda b: setattr(b.resnets[0].conv2, "forward", torch.tanh),
    "circular": lambda b: setattr(b.resnets[0].conv2, "padding_mode", "circular"),
    "weight_norm": lambda b: nn.utils.parametrizations.weight_norm(b.resnets[0].conv2),
    "frozen": lambda b: b.resnets[0].requires_grad_(False),
    "sliced": lambda b: b.attentions[0].set_attention_slice(1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_blocks_that_are_edited_afterwards(edit):
    plain, fused = twins(unet())
    for network in (plain, fused):
        EDITS[edit](network.mid_block)
    assert_same(plain, fused, *inputs())


def test_dropout_drops_in_training():
    fused, (x, t) = dk.fuse(unet("centered")), inputs()
    assert torch.equal(fused(x, t).sample, fused(x, t).sample)
    assert not torch.equal(fused.train()(x, t).sample, fused(x, t).sample)


@pytest.mark.parametrize("rate", [0.0001, 0.1, 0.75, 1.0])
def test_dropout_keeps_its_rate_and_the_mean(rate):
    torch.manual_seed(0)
    out = blocks._drop(torch.ones(3, 33, 101, 101).to(memory_format=torch.channels_last), rate)
    assert float((out == 0).float().mean()) == pytest.approx(rate, abs=2e-3)
    assert float(out.mean()) == pytest.approx(float(rate < 1), abs=1e-2)


def test_gradient_checkpointing():
    plain, fused = twins(unet("centered").train())
    dk.fuse(plain)  # so that both drop the same values
    fused.enable_gradient_checkpointing()
    assert_same(plain, fused, *inputs())


def test_second_derivatives():
    def curvature(network, x, t):
        x = x.detach().requires_grad_()
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            (slope,) = torch.autograd.grad(
                network(x, t).sample.square().sum(), x, create_graph=True
            )
        return torch.autograd.grad(slope.square().sum(), x)[0]

    given = inputs()
    plain, fused = (curvature(network, *given) for network in twins(unet()))
    assert error(fused, plain) < 1e-4


def test_autocast_errs_at_most_twice_as_much_as_torch(quick_device):
    (plain, fused), given = twins(unet().to(quick_device)), inputs(quick_device)
    wanted = result_and_gradients(plain, *given)
    with torch.autocast(quick_device.type, torch.bfloat16):
        ours, theirs = result_and_gradients(fused, *given), result_and_gradients(plain, *given)
    for found, other, exact in zip(ours, theirs, wanted, strict=True):
        assert error(found, exact) < 2 * error(other, exact)


def test_it_traces_as_one_graph():
    plain, fused = twins(unet("scale_shift"))
    assert_same(plain, torch.compile(fused, backend="aot_eager", fullgraph=True), *inputs())


def test_it_saves_as_an_ordinary_model(tmp_path):
    plain, fused = twins(unet())
    assert list(fused.state_dict()) == list(plain.state_dict())
    fused.save_pretrained(tmp_path)
    assert_same(UNet2DModel.from_pretrained(tmp_path), pickle.loads(pickle.dumps(fused)), *inputs())


def test_fusing_twice_is_fusing_once(recwarn):
    network = unet()
    assert dk.fuse(dk.fuse(network)) is network
    assert type(network.mid_block.resnets[0]).__qualname__ == "FusedResnet"
    assert not recwarn


def test_a_model_with_nothing_to_swap():
    with pytest.warns(UserWarning, match="no block to swap in Linear"):
        dk.fuse(nn.Linear(1, 1))
    with pytest.raises(TypeError, match=r"pipe\.unet"):
        dk.fuse("unet")
