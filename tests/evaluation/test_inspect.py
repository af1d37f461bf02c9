import json

import numpy as np
import pytest
import torch
from PIL import Image

import dualkern as dk
from dualkern.cli import main
from tests.helpers import SCHEDULE, THREE_TO_ONE, SmallNet


def test_a_dual_models_numbers_and_figures(tmp_path):
    def constant(x, t):
        return dk.Heads(0 * x + 0.5, 0 * x, 0 * x + THREE_TO_ONE)

    np.save(tmp_path / "white.npy", np.full((3, 4, 4), 255, np.uint8))
    model = dk.Denoiser(constant, SCHEDULE, shape=(1, 4, 4))
    *pictures, numbers = dk.inspect(
        model, tmp_path / "out", tmp_path / "white.npy", num=1, steps=2, title=r"$\nonsense_$"
    )
    names = {"errors", "estimates", "gate", "gate-maps", "strips"}
    assert {path.stem for path in pictures} == names
    assert all(np.array(Image.open(path)).std() > 0 for path in pictures)
    found = json.loads(numbers.read_text())
    assert found["timesteps"] == [999, 0] and found["gate"] == pytest.approx([0.75, 0.75])
    by_head = [found[key]["x0 head"] for key in ("error", "mean", "variance")]
    assert by_head == [[0.25, 0.25], [0.5, 0.5], [0, 0]]
    assert found["error"]["from ε head"][1] < 1e-3 < 1e3 < found["error"]["from ε head"][0]


def test_a_single_output_model_of_sequences_gets_curves_alone(tmp_path):
    net = SmallNet(3)
    schedule = dk.Schedule([0.9, 0.5, 0.0])
    model = dk.Denoiser(lambda x, t: net(x[..., None], t)[..., 0], schedule, "epsilon", (3, 5))
    with torch.no_grad():
        written = dk.inspect(model, tmp_path, num=2, steps=3)
    assert [path.stem for path in written] == ["errors", "estimates", "numbers"]


def test_a_folder_in_use_is_refused(tmp_path, capsys):
    (tmp_path / "gate.png").write_text("mine")
    assert main(["inspect", "--out", str(tmp_path)]) == 1
    assert "already exists" in capsys.readouterr().err
    assert (tmp_path / "gate.png").read_text() == "mine"
