import json

import pytest
import torch

import dualkern as dk
from dualkern.bench import samplers
from dualkern.cli import main
from tests.fused.networks import error, unet
from tests.helpers import SCHEDULE


@pytest.mark.parametrize("prediction", ["epsilon", "sample", "v_prediction", "dual"])
def test_diffusers_loop_draws_the_same_images(prediction):
    network = unet("classes", out_channels=7 if prediction == "dual" else 3)
    model = dk.Denoiser(network, SCHEDULE, prediction, (3, 8, 8), clip=1.0, classes="abcde")
    task, x = samplers.Task(model, 3, torch.float32), torch.randn(2, 3, 8, 8)
    assert error(samplers.ours(task).sample(x), samplers.eager(task).sample(x)) < 1e-4


def test_the_command(tmp_path, capsys):
    options = "--size 8x12 --batch-size 2 --steps 1 --seconds 0.1 --device cpu --peers compile"
    assert main(["bench", "sample", "tiny", *options.split(), "--json", str(tmp_path / "r")]) == 0
    report = json.loads((tmp_path / "r").read_text())
    ours, eager = report["rows"]["dualkern"], report["rows"]["eager"]
    assert report["shape"] == [3, 8, 12] and 0 < ours["network_error"] < 1e-4
    ratio = ours["images_per_s"]["2"] / eager["images_per_s"]["2"]
    assert report["against_fastest_peer"]["2"] == {"peer": "eager", "ratio": ratio}
    assert "skipped: not ready in time" in capsys.readouterr().out


def test_a_crash_ends_the_command(tmp_path, capsys):
    (tmp_path / "fragile.py").write_text(
        "import os, dualkern as dk\n"
        "def build(): return dk.Denoiser(lambda x, t: os._exit(1), dk.Schedule.linear(), "
        "'epsilon', (1, 2, 2))"
    )
    assert main(["bench", "sample", f"{tmp_path}/fragile.py:build", "--device", "cpu"]) == 1
    assert "terminated abruptly" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [("--peers jax", "got 'jax'"), ("--batch-size 0", "batch_size"), ("--size 7", "multiples of")],
)
def test_mistakes(options, message, capsys):
    assert main(["bench", "sample", "tiny", *options.split()]) == 1
    assert message in capsys.readouterr().err
