"""Whatever is done to a model works the same after dk.fuse, and under a sampler."""

import copy
import functools
import types

import accelerate
import pytest
import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets.unet_2d_blocks import DownBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import nn

import dualkern as dk
from dualkern.models.digest import model_digest
from dualkern.models.fused import can_fuse_whole
from dualkern.models.fused.adapter import Upgraded
from dualkern.models.tables import Table
from tests.fused.networks import error, text_unet, unet
from tests.helpers import SCHEDULE
from tests.sampling.test_graphs import captures, where  # noqa: F401

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
CPU = torch.device("cpu")


def denoiser(network):
    prediction = "dual" if isinstance(network, Upgraded) else "sample"
    return dk.Denoiser(network, SCHEDULE, prediction, (3, 8, 8))


@torch.no_grad()
def forward(network):
    return network(X, 500).sample


def wrap_columns(layer, x, weight, bias):
    rows, columns = layer.padding
    x = F.pad(x, (columns, columns, 0, 0), mode="circular")
    return F.conv2d(x, weight, bias, layer.stride, (rows, 0))


def tile(network):
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer._conv_forward = types.MethodType(wrap_columns, layer)


def halved(function):
    @functools.wraps(function)
    def patch(*arguments, **keywords):
        out = function(*arguments, **keywords)
        if isinstance(out, tuple):
            return out[0] / 2, *out[1:]
        return out / 2 if torch.is_tensor(out) else type(out)(out.sample / 2)

    return patch


PATCHED = [
    "tile",
    (nn.Conv2d, "_conv_forward"),
    (nn.Conv2d, "forward"),
    (nn.Conv2d, "__call__"),
    (nn.GroupNorm, "forward"),
    (nn.SiLU, "forward"),
    (nn.Linear, "forward"),
    (nn.Module, "_call_impl"),
    (ResnetBlock2D, "forward"),
    (Attention, "forward"),
    (AttnProcessor2_0, "__call__"),
    (Upsample2D, "forward"),
    (Downsample2D, "forward"),
    (DownBlock2D, "forward"),
    (UNet2DModel, "forward"),
    (F, "conv2d"),
    (F, "group_norm"),
    (F, "scaled_dot_product_attention"),
]


@pytest.mark.parametrize("patched", PATCHED, ids=lambda p: p if p == "tile" else p[0].__name__)
def test_a_patch_is_honoured(patched):
    plain = unet()
    fused, sampler = dk.fuse(copy.deepcopy(plain)), dk.Sampler(denoiser(plain), 1, "ddim")
    before = sampler(X)
    with pytest.MonkeyPatch.context() as patcher:
        if patched == "tile":
            tile(nn.ModuleList([plain, fused]))
        else:
            patcher.setattr(*patched, halved(getattr(*patched)))
        wanted = dk.Sampler(sampler.model, 1, "ddim", fuse=False)(X)
        assert error(wanted, before) > 1e-3
        assert error(sampler(X), wanted) < 1e-5
        assert error(forward(fused), forward(plain)) < 1e-5
    assert can_fuse_whole(plain) == (patched != "tile")


def test_a_function_mode_is_honoured():
    class SkipAttention(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            skipped = function is F.scaled_dot_product_attention
            return args[2] if skipped else function(*args, **kwargs or {})

    fused, sampler = dk.fuse(unet()), dk.Sampler(denoiser(unet()), 1, "ddim", timesteps=[500])
    before = sampler(X)
    with SkipAttention():
        wanted, found = forward(sampler.model.net), [forward(fused), sampler(X)]
    assert max(error(each, wanted) for each in found) < 1e-5 < error(before, wanted)
    with torch.device("cpu"):
        assert can_fuse_whole(fused)


def test_a_compiled_sampler_follows_a_later_hook(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))

    class Net(nn.Sequential):
        def forward(self, x, t):
            return self[0](x)

    sampler = dk.Sampler(denoiser(Net(nn.Conv2d(3, 3, 1))), 1, "ddim", compile=True)
    before = sampler(X)
    sampler.model.net[0].register_forward_hook(lambda _, __, out: -out)
    assert error(sampler(X), -before) < 1e-6


def test_a_compiled_block_follows_a_later_patch(monkeypatch):
    plain = ResnetBlock2D(in_channels=8, temb_channels=None, groups=2)
    compiled = torch.compile(dk.fuse(copy.deepcopy(plain)), backend="eager", fullgraph=True)
    x = torch.randn(1, 8, 4, 4)
    compiled(x, None)
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", wrap_columns)
    assert error(compiled(x, None), plain(x, None)) < 1e-5


def test_a_patch_reaches_a_captured_step(where, monkeypatch):  # noqa: F811
    model, x = denoiser(unet().to(where)), X.to(where)
    replayed, plain = (dk.Sampler(model, 1, graph=fast, fuse=fast) for fast in (True, False))
    replayed(x)
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", wrap_columns)
    assert error(replayed(x), plain(x)) < 1e-5


def dispatch(network, folder):
    places = {name: "disk" if "up" in name else "cpu" for name, _ in network.named_children()}
    accelerate.dispatch_model(network, places, main_device="cpu", offload_dir=folder)


def offload_groups(network, _, **options):
    from diffusers.hooks import apply_group_offloading

    apply_group_offloading(network, CPU, **options)


def store_in(dtype):
    def cast(network, _):
        from diffusers.hooks import apply_layerwise_casting

        apply_layerwise_casting(network, dtype, torch.float32)

    return cast


PLACEMENTS = {
    "sequential": lambda network, _: accelerate.cpu_offload(network, CPU),
    "model": lambda network, _: accelerate.cpu_offload_with_hook(network, CPU),
    "disk": lambda network, folder: accelerate.disk_offload(network, folder, CPU),
    "device_map": dispatch,
    "leaves": functools.partial(offload_groups, offload_type="leaf_level"),
    "groups_on_disk": lambda network, folder: offload_groups(
        network, None, num_blocks_per_group=1, offload_to_disk_path=str(folder)
    ),
    "bfloat16_storage": store_in(torch.bfloat16),
    "float8_storage": store_in(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_offloading_and_casting(placement, tmp_path):
    plain, fused = unet(), dk.fuse(unet())
    sampler = dk.Sampler(denoiser(plain), 1, "ddim", timesteps=[500])
    sampler(X)
    PLACEMENTS[placement](plain, tmp_path / "plain")
    PLACEMENTS[placement](fused, tmp_path / "fused")
    wanted = forward(plain)
    assert error(forward(fused), wanted) < 1e-5
    assert error(sampler(X), wanted) < 1e-5
    dk.sample_to(dk.Sampler(sampler.model, 1, device="cpu"), tmp_path / "out.npz", 1)
    assert error(forward(plain), wanted) == 0


def test_offloaded_weights_are_not_captured(where, captures):  # noqa: F811
    model = denoiser(unet())
    wanted = dk.Sampler(model, 1, graph=False)(X)
    accelerate.cpu_offload(model.net, torch.device(where))
    sampler = dk.Sampler(model, 1)
    assert sampler.device.type == where
    assert error(sampler(X.to(where)), wanted) < 1e-4 and not captures
    with pytest.raises(ValueError, match="cannot replay the hooks"):
        dk.Sampler(model, 1, graph=True)(X.to(where))


def upgraded_with_a_table():
    model = denoiser(Upgraded(unet(), SCHEDULE, "epsilon").eval())
    adapter = {name: x + 0.05 for name, x in model.net.adapter.state_dict().items()}
    weights = torch.zeros(1, 4, 3, dtype=torch.float64)
    weights[0, 0, 1] = 1
    model.tables[1] = Table(
        [500], weights.new_zeros(1), weights, None, 1.0, model_digest(model), {}, adapter
    )
    return model


@pytest.mark.parametrize("part", ["", "net", "net.unet"])
def test_an_offloaded_model_keeps_its_table_and_the_tables_adapter(part):
    model = upgraded_with_a_table()
    wanted = [dk.Sampler(model, 1, solver)(X) for solver in ("tuned", "ddim")]
    accelerate.cpu_offload(model.get_submodule(part), CPU)
    for solver, images in zip(("tuned", "ddim"), wanted, strict=True):
        assert error(dk.Sampler(model, 1, solver)(X), images) < 1e-5


@pytest.mark.parametrize("part", ["net", "net.adapter"])
def test_a_tiled_upgraded_model_commutes_with_a_shift(part):
    model = upgraded_with_a_table()
    before = dk.Sampler(model, 1)(X)
    tile(model.get_submodule(part))
    sampler = dk.Sampler(model, 1, "tuned")
    assert error(sampler(X), dk.Sampler(model, 1, fuse=False)(X)) < 1e-5 < error(sampler(X), before)
    if part == "net":
        assert error(sampler(X.roll(2, 3)), sampler(X).roll(2, 3)) < 1e-5


def test_a_device_map_does_not_split_a_fused_block():
    options = {"max_memory": {"cpu": 300_000}, "no_split_module_classes": ["ResnetBlock2D"]}
    plain, fused = (
        accelerate.infer_auto_device_map(network, **options)
        for network in (text_unet(), dk.fuse(text_unet()))
    )
    assert fused == plain and set(plain.values()) == {"cpu", "disk"}


def test_weights_that_are_kept_in_float32_do_not_decide_the_inputs_dtype():
    class Net(nn.Module):
        _keep_in_fp32_modules = ("gain",)

        def __init__(self):
            super().__init__()
            self.gain, self.mix = nn.Parameter(torch.ones(())), nn.Conv2d(3, 3, 1).bfloat16()

        def forward(self, x, t):
            return self.gain * self.mix(x)

    net = Net()
    assert error(dk.Sampler(denoiser(net), 1, "ddim")(X), net(X.bfloat16(), None)) < 1e-6
