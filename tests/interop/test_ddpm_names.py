"""The original network is written out here as a function of its state dict."""

import math

import pytest
import torch
import torch.nn.functional as F

import dualkern as dk
from dualkern.models.fused import can_fuse_whole
from tests.fused.networks import error


class Original:
    """Two levels, with attention on the second. Weights are made as they are first asked for."""

    def __init__(self, outputs):
        self.outputs, self.state = outputs, {}

    def weights(self, name, *shape):
        if f"{name}.weight" not in self.state:
            self.state[f"{name}.weight"] = torch.randn(shape) / math.prod(shape[1:]) ** 0.5
            self.state[f"{name}.bias"] = torch.randn(shape[0]) / 4
        return self.state[f"{name}.weight"], self.state[f"{name}.bias"]

    def conv(self, name, x, width, size=3, stride=1):
        weights = self.weights(name, width, x.shape[1], size, size)
        return F.conv2d(x, *weights, stride, size // 2 if stride == 1 else 0)

    def dense(self, name, x, width):
        return F.linear(x, *self.weights(name, width, x.shape[1]))

    def norm(self, name, x):
        return F.group_norm(x, 32, *self.weights(name, x.shape[1]), 1e-6)

    def block(self, name, x, time, width):
        y = self.conv(f"{name}.conv1", F.silu(self.norm(f"{name}.norm1", x)), width)
        y = y + self.dense(f"{name}.temb_proj", F.silu(time), width)[..., None, None]
        y = self.conv(f"{name}.conv2", F.silu(self.norm(f"{name}.norm2", y)), width)
        return y + (x if x.shape[1] == width else self.conv(f"{name}.nin_shortcut", x, width, 1))

    def attention(self, name, x):
        y = self.norm(f"{name}.norm", x)
        q, k, v = (self.conv(f"{name}.{part}", y, 64, 1).flatten(2).mT for part in "qkv")
        y = ((q @ k.mT / 8).softmax(-1) @ v).mT.reshape(x.shape)
        return x + self.conv(f"{name}.proj_out", y, 64, 1)

    def __call__(self, x, t):
        angles = t[:, None] * 10000 ** -torch.linspace(0, 1, 16)
        time = self.dense("temb.dense.0", torch.cat([angles.sin(), angles.cos()], 1), 128)
        time = self.dense("temb.dense.1", F.silu(time), 128)
        skips = [self.conv("conv_in", x, 32)]
        skips.append(self.block("down.0.block.0", skips[-1], time, 32))
        skips.append(self.conv("down.0.downsample.conv", F.pad(skips[-1], (0, 1, 0, 1)), 32, 3, 2))
        x = self.attention("down.1.attn.0", self.block("down.1.block.0", skips[-1], time, 64))
        skips.append(x)
        x = self.attention("mid.attn_1", self.block("mid.block_1", x, time, 64))
        x = self.block("mid.block_2", x, time, 64)
        for i in range(2):
            x = self.block(f"up.1.block.{i}", torch.cat([x, skips.pop()], 1), time, 64)
            x = self.attention(f"up.1.attn.{i}", x)
        x = self.conv("up.1.upsample.conv", F.interpolate(x, scale_factor=2), 64)
        for i in range(2):
            x = self.block(f"up.0.block.{i}", torch.cat([x, skips.pop()], 1), time, 32)
        return self.conv("conv_out", F.silu(self.norm("norm_out", x)), self.outputs)


def original(outputs=3):
    torch.manual_seed(0)
    network = Original(outputs)
    network(torch.zeros(1, 3, 4, 4), torch.zeros(1))
    return network


@pytest.mark.parametrize(("outputs", "prediction"), [(3, "epsilon"), (7, "dual")])
def test_it_computes_what_the_original_did(outputs, prediction, tmp_path):
    network, given = original(outputs), (torch.randn(2, 3, 32, 32), torch.tensor([4, 300]))
    dk.save(dk.from_ddpm_state_dict(network.state), tmp_path / "model")
    model = dk.load(tmp_path / "model")
    assert (model.prediction, model.shape) == (prediction, (3, 32, 32))
    assert error(model(*given), network(*given)) < 1e-4
    assert can_fuse_whole(model.net)


def test_a_checkpoint_with_two_networks_gives_its_average():
    state = original().state
    stored = {f"ema.{name}": weight for name, weight in state.items()}
    stored |= {f"model.{name}": -weight for name, weight in state.items()}
    checkpoint = {"epoch": 3, "state_dict": stored | {"diffusion.betas": torch.ones(5)}}
    for prefix, sign in ((None, 1), ("model", -1)):
        model = dk.from_ddpm_state_dict(checkpoint, size=(8, 12), prefix=prefix)
        assert torch.equal(model.net.conv_in.bias, sign * state["conv_in.bias"])
        assert model.shape == (3, 8, 12)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.clear(), "not a DDPM U-Net's"),
        (lambda state: state.pop("conv_in.weight"), "lacks conv_in.weight"),
        (lambda state: state.pop("mid.attn_1.k.bias"), "nothing for mid_block"),
        (lambda state: state.update({"mid.gate.weight": torch.ones(1)}), "mid.gate.weight"),
    ],
)
def test_other_state_dicts_are_refused(edit, message):
    edit(state := original().state)
    with pytest.raises(ValueError, match=message):
        dk.from_ddpm_state_dict(state)
