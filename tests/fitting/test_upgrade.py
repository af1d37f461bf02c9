import json
import shutil

import numpy as np
import pytest
import torch

import dualkern as dk
from dualkern.cli import main
from dualkern.fitting import upgrading
from dualkern.sampling.network import Network
from tests.fused.networks import error, labels_for, unet
from tests.helpers import SCHEDULE, SmallNet

X = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))
T = torch.tensor([990, 400, 3])


def base(name="plain", prediction="epsilon"):
    classes = list("abcde") if name == "classes" else ()
    return dk.Denoiser(unet(name), SCHEDULE, prediction, (3, 8, 8), clip=1.0, classes=classes)


def call(model, fuse=True, dtype=None, compile=False, **cond):
    network = Network(model, T.tolist(), dtype, compile, fuse)
    with network.running(X):
        network(X.flip(0), T, **cond)
        return network(X, T, **cond)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["plain", "classes", "adm", "centered"])
def test_epsilon_is_unchanged_and_the_fused_forward_equals_diffusers(name):
    original = base(name)
    cond, weights = labels_for(original.net, 3), [p.clone() for p in original.parameters()]
    model = dk.upgrade(original, num=20)
    out = call(model, **cond)
    assert model.prediction == "dual" and torch.equal(out[:, 3:6], call(original, **cond))
    assert error(out, call(model, fuse=False, **cond)) < 1e-5
    for before, after in zip(weights, original.parameters(), strict=True):
        assert torch.equal(before, after) and after.grad is None and after.requires_grad


def test_a_v_model_keeps_its_estimate():
    original = base(prediction="v_prediction")
    found = dk.Sampler(dk.upgrade(original, num=4), 3, gate="eps")(X)
    assert error(found, dk.Sampler(original, 3)(X)) < 1e-4


def test_a_learned_variance_is_passed_on():
    original = dk.Denoiser(
        unet(out_channels=6), SCHEDULE, "epsilon", (3, 8, 8), clip=1.0, learned_variance=True
    )
    dk.upgrade(original, out="dual", num=4)
    found = dk.Sampler(dk.load("dual"), 3, "ddpm", gate="eps").sample(2)
    assert error(found, dk.Sampler(original, 3, "ddpm").sample(2)) < 1e-4


def test_the_adapter_traces_as_one_graph_in_half_precision(monkeypatch):
    compile, model = torch.compile, dk.upgrade(base(), num=20)
    monkeypatch.setattr(
        torch, "compile", lambda model, **_: compile(model, backend="eager", fullgraph=True)
    )
    assert error(call(model, dtype=torch.bfloat16, compile=True), call(model)) < 0.05
    wanted = call(model)
    assert error(call(model.bfloat16()), wanted) < 0.05


@pytest.mark.parametrize("pool_bytes", [2**30, 2**18])
def test_the_head_learns_the_data_and_the_gate_prefers_it_at_high_noise(pool_bytes, monkeypatch):
    monkeypatch.setattr(upgrading, "POOL_BYTES", pool_bytes)
    np.save("data.npy", np.full((8, 8, 8, 3), [255, 0, 191], np.uint8))
    out = call(dk.upgrade(base(), "data.npy", num=96))[0]
    assert (out[:3].mean((1, 2)) - torch.tensor([1, -1, 0.5])).abs().max() < 0.15
    assert out[6].sigmoid().min() > 0.9


def test_the_folder_refers_to_its_base_and_checks_it(tmp_path, monkeypatch):
    dk.save(base(), "base")
    wanted = dk.Sampler(dk.upgrade("base", out="dual", num=20), 2)(X)
    assert sorted(path.name for path in (tmp_path / "dual").iterdir()) == [
        "adapter.safetensors",
        "dualkern.json",
    ]
    monkeypatch.chdir("/")
    assert torch.equal(dk.Sampler(dk.load(tmp_path / "dual"), 2)(X), wanted)

    shutil.rmtree(tmp_path / "base")
    with pytest.raises(FileNotFoundError, match="needs its base"):
        dk.load(tmp_path / "dual")
    other = base()
    other.net.conv_in.bias.data[0] += 1e-3
    dk.save(other, tmp_path / "base")
    with pytest.raises(ValueError, match="is not the model that"):
        dk.load(tmp_path / "dual")


def test_a_base_that_was_changed_in_memory_is_saved_too():
    dk.save(base(), "base")
    model = dk.upgrade("base", num=4)
    model.net.unet.conv_in.bias.data += 1
    dk.save(model, "dual")
    shutil.move("dual", "moved")
    assert error(call(dk.load("moved")), call(model)) < 1e-6


def test_upgrade_then_tune_then_sample(capsys):
    dk.save(base(), "base")
    assert main(["upgrade", "base", "--num", "8"]) == 0
    assert (
        main(
            [
                "tune",
                "base-dual",
                "--steps",
                "2",
                "--num",
                "4",
                "--trials",
                "1",
                "--out",
                "base-dual",
            ]
        )
        == 0
    )
    assert main(["sample", "base-dual", "--steps", "2", "--num", "2"]) == 0
    assert "2 tuned steps" in capsys.readouterr().out
    with open("base-dual/dualkern.json") as file:
        assert json.load(file)["training"] == {"data": None, "num": 8, "seed": 0}
    assert main(["upgrade", "base"]) == 1 and "already exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: "fashion-mnist", "only an epsilon or v model"),
        (lambda: dk.Denoiser(SmallNet(3), SCHEDULE, "epsilon"), "only a UNet2DModel"),
        (lambda: base().bfloat16(), "float32 weights"),
    ],
)
def test_what_cannot_be_upgraded_is_named(model, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        dk.upgrade(model(), out="dual")
    assert not list(tmp_path.iterdir())
