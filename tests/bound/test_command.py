import json

import numpy as np
import pytest
import torch
from PIL import Image

import dualkern as dk
from dualkern.cli import main
from dualkern.evaluation.likelihood import bits_per_dim
from dualkern.models.unet import build_unet
from tests.training.runs import NETWORK

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 8, 8), dtype=np.uint8)
COMMAND = ["eval", "model", "--data", "data.npz", "--bound", "--device", "cpu"]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", images=PIXELS, labels=[0, 1, 1, 0, 1])
    unet, schedule = build_unet(NETWORK, 1, 4, classes=2), dk.Schedule.cosine(8)
    dk.save(dk.Denoiser(unet, schedule, classes=["0", "1"], learned_variance=True), "model")
    return dk.load("model")


@pytest.mark.parametrize("steps", [None, 4])
def test_the_command_reports_and_plots_what_the_function_gives(model, steps, tmp_path, capsys):
    more = ["--json", "b.json", "--plot", "b.png", "--batch-size", "2"]
    assert main(COMMAND + more + ["--bound-steps", "4"] * bool(steps)) == 0
    cond = {"class_labels": torch.tensor([0, 1, 1, 0, 1])}
    wanted = bits_per_dim(model, torch.tensor(PIXELS[:, None]) / 127.5 - 1, steps, cond=cond)
    result = json.loads((tmp_path / "b.json").read_text())
    assert result["by_image"]["total"] == pytest.approx(wanted.total.tolist(), rel=1e-4)
    assert result["by_timestep"][0] == pytest.approx(wanted.reconstruction.mean().item(), rel=1e-4)
    assert result["error"] == pytest.approx(wanted.total.std().item() / 5**0.5, rel=1e-2)
    assert (result["timestep_error"] is None) == (steps is None)
    assert f"Bound {result['total']:.3f} ±" in capsys.readouterr().out
    assert Image.open("b.png").size == (1100, 440)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*COMMAND, "--plot", "data.npz", "--overwrite"], "--plot must end in"),
        ([*COMMAND, "--plot", "data.npz"], "already exists"),
        ([*COMMAND, "--bound-steps", "9"], "from 4 to 8"),
        ([*COMMAND, "--steps", "4"], "--steps does not apply"),
        ([*COMMAND, "--gate", "x"], "--gate does not apply"),
        ([*COMMAND[:4], "--plot", "b.png"], "need --bound"),
    ],
)
def test_bad_options_are_named(words, message, capsys):
    assert main(words) == 1 and message in capsys.readouterr().err
