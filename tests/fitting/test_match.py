"""Tuning with data: the last step, and an upgraded model's adapter, learn the data's look."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import dualkern as dk
from dualkern.cli import main
from dualkern.fitting import critic, matching, tuning
from dualkern.fitting.critic import gap
from dualkern.models.digest import model_digest
from tests.fitting.test_tune import gaussian_model, noise
from tests.fitting.test_upgrade import base
from tests.fused.networks import error

QUICK = {"num": 4, "trials": 1, "rounds": 0}
X_T = noise(8, 3, 8, 8)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(matching, "UPDATES", 40)
    monkeypatch.setattr(tuning, "MATCHED_NUM", 32)
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), "small.safetensors")
    monkeypatch.setattr(critic, "Extractor", lambda *_, **__: small())
    save_data("red.npy", 0.3 * noise(64, 8, 8, 3) + torch.tensor([0.5, -0.3, -0.3]))


def small():
    return dk.Extractor("timm:test_resnet.r160_in1k", "small.safetensors", 16)


def save_data(name, images):
    np.save(name, (127.5 * (images.clamp(-1, 1) + 1)).round().byte().numpy())


def matched(name="plain", steps=3, out=None):
    model = dk.upgrade(base(name), num=8)
    assert dk.tune(model, steps, out, data="red.npy", **QUICK)[steps].record["match"]["kept"]
    return model


def redness(images):
    return float((images[:, 0] - images[:, 1]).mean())


def test_the_gap_leaves_out_the_luck_of_few_rows():
    assert gap(torch.tensor([[1.0, 0], [3, 2], [-1, 1]])) == pytest.approx((3 - 1 - 1) / 3)


def test_any_models_last_step_moves_toward_the_datas_contrast():
    save_data("faint.npy", 0.2 * noise(64, 8, 8, 3))
    model = gaussian_model((3, 8, 8))
    table = dk.tune(model, 2, data="faint.npy", extractor=small(), **QUICK)[2]
    assert table.adapter is None
    assert 0.2 < dk.Sampler(model, 2)(X_T).std() < 0.45  # the model's own is 0.5


@pytest.mark.parametrize(("name", "steps"), [("plain", 1), ("plain", 3), ("classes", 2)])
def test_an_adapter_learns_the_datas_colour(name, steps):
    model = matched(name, steps)
    assert (
        redness(dk.Sampler(model, steps)(X_T)) > redness(dk.Sampler(model, 32, "unipc")(X_T)) + 0.05
    )


def test_the_model_itself_is_unchanged():
    model = dk.upgrade(base(), num=8)
    digest, wanted = model_digest(model), dk.Sampler(model, 3, "ddim")(X_T)
    dk.tune(model, 3, data="red.npy", jpeg=True, **QUICK)
    dk.Sampler(model, 3)(X_T)
    assert model.tables[3].adapter and model_digest(model) == digest
    assert torch.equal(dk.Sampler(model, 3, "ddim")(X_T), wanted)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_tables_adapter_serves_unfused_and_follows_the_models_dtype():
    model = matched()
    sampler, wanted = dk.Sampler(model, 3, fuse=False), dk.Sampler(model, 3)(X_T)
    assert error(sampler(X_T), wanted) < 1e-3
    model.double()
    assert error(sampler(X_T.double()), wanted) < 1e-3
    model.net = torch.nn.Sequential(model.net)
    with pytest.raises(ValueError, match="adapter of its own"):
        dk.Sampler(model, 3)


def test_a_tables_adapter_is_saved_and_replaced_with_it(capsys):
    wanted = dk.Sampler(matched(out="out"), 3)(X_T)
    assert torch.equal(dk.Sampler(dk.load("out"), 3)(X_T), wanted)
    (first,) = Path("out/tables").glob("*.safetensors")

    again = "tune out --steps 3 --num 4 --trials 1 --rounds 0 --seed 1 --out out --overwrite"
    assert main([*again.split(), "--data", "red.npy"]) == 0
    assert "matched to the data" in capsys.readouterr().out
    (second,) = Path("out/tables").glob("*.safetensors")
    assert json.loads(Path("out/tables/3.json").read_text())["adapter"] == second.name != first.name
    second.unlink()
    with pytest.raises(ValueError, match=r"3\.json is not a solver's table.*safetensors"):
        dk.load("out")


def test_a_match_that_gains_nothing_is_undone(monkeypatch):
    monkeypatch.setattr(matching, "LEARNING_RATE", 0.0)
    plain = dk.tune(gaussian_model((3, 8, 8)), 2, **QUICK)[2]
    table = dk.tune(gaussian_model((3, 8, 8)), 2, data="red.npy", **QUICK)[2]
    assert not table.record["match"]["kept"] and table.digest == plain.digest


def test_data_that_cannot_serve_is_named():
    save_data("blank.npy", torch.zeros(4, 8, 8, 3))
    with pytest.raises(ValueError, match="differ from each other"):
        dk.tune(gaussian_model((3, 8, 8)), 2, data="blank.npy")
    with pytest.raises(ValueError, match="takes no pictures"):
        dk.tune(gaussian_model((2, 8, 8)), 2, data="red.npy")
    with pytest.raises(ValueError, match="need data"):
        dk.tune(gaussian_model(), 2, jpeg=True)
