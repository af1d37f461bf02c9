"""Presets, configs and pretrained weights."""

import json
from pathlib import Path

import pytest
import torch

import dualkern as dk
from dualkern.models.unet import build_unet
from tests.training.runs import NETWORK, finish

X, T = torch.linspace(-1, 1, 384).view(2, 3, 8, 8), torch.tensor([5, 700])


def pretrained(name, prediction="epsilon", classes=()):
    unet = build_unet("net.json", 3, 3, classes=len(classes))
    dk.save(dk.Denoiser(unet, dk.Schedule.cosine(800), prediction, classes=classes), name)
    return dk.load(name)


def test_the_cifar_preset_is_the_ddpm_network_and_recipe():
    with torch.device("meta"):
        unet = build_unet("cifar10", 3, 3)
    assert sum(x.numel() for x in unet.parameters()) == 35_746_307 and unet.config.dropout == 0.1
    recipe = dk.Recipe("cifar10")
    assert (recipe.learning_rate, recipe.batch_size, recipe.ema_decay) == (2e-4, 128, 0.9999)
    assert (
        recipe.flips and recipe.gradient_clip == 1 and not dk.Recipe("cifar10", flips=False).flips
    )


@pytest.mark.parametrize(("preset", "side"), [("faces64", 64), ("imagenet128", 128)])
def test_the_large_presets_take_their_sizes(preset, side):
    with torch.device("meta"):
        unet, labels = build_unet(preset, 3, 7, classes=10), torch.zeros(1, dtype=torch.long)
        assert unet(torch.zeros(1, 3, side, side), labels, labels).sample.shape == (
            1,
            7,
            side,
            side,
        )
    assert unet.config.sample_size == side


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_known_by_its_contents_however_it_was_saved(encoding):
    finish("run", 1)
    Path("model/unet").mkdir(parents=True)
    text = json.dumps({"_class_name": "UNet2DModel", **NETWORK}, indent=1)
    Path("model/unet/config.json").write_text(text, encoding, newline="\r\n")
    assert len(finish("run", 2, preset=Path("model"))) == 1


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ({"widths": 3}, {}, "sets widths"),
        ({"_class_name": "UNet2DConditionModel"}, {}, "expected a UNet2DModel"),
        ({"time_embedding_type": "fourier"}, {}, "use 'positional'"),
        ({}, {"size": 7}, "multiples of 2"),
        ({}, {"preset": "huge"}, "preset must be tiny, cifar10"),
        ({}, {"freeze_encoder": True}, "needs init"),
        ({}, {"precision": "int8"}, "precision must be"),
    ],
)
def test_a_bad_start_leaves_no_folder(config, changes, message):
    Path("net.json").write_text(json.dumps(NETWORK | config))
    with pytest.raises(ValueError, match=message):
        finish("run", 1, **changes)
    assert not Path("run").exists()


@pytest.mark.parametrize("classes", [(), ("1", "0")])
def test_a_dual_model_begins_as_its_epsilon_parent(classes):
    parent = pretrained("parent", classes=classes)
    finish("run", 1, preset=None, init="parent", conditional=True, learning_rate=1e-12)
    model, labels = dk.load("run"), torch.tensor([0, 1])
    out = model(X, T, class_labels=labels)
    wanted = parent(X, T, **{"class_labels": 1 - labels} if classes else {})
    torch.testing.assert_close(out[:, 3:6], wanted)
    assert out[:, 6].sigmoid().max() < 0.02 and len(model.schedule) == 800


def test_a_frozen_encoder_stays_and_the_rest_learns():
    before = pretrained("parent").net.state_dict()
    finish("run", 2, preset=None, init="parent", freeze_encoder=True)
    after = dk.load("run").net.state_dict()
    moved = {name.split(".")[0] for name in after if not torch.equal(after[name], before[name])}
    assert moved == {"up_blocks", "conv_norm_out", "conv_out"}


def test_a_parent_that_does_not_fit_is_refused():
    pretrained("v", "v_prediction")
    with pytest.raises(ValueError, match="only an epsilon model"):
        finish("run", 1, preset=None, init="v")
    pretrained("labelled", classes=("a",))
    with pytest.raises(ValueError, match="must be conditional"):
        finish("run", 1, preset=None, init="labelled")
