"""Files that version 0.1.0 wrote, and the samples that it drew from them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import dualkern as dk
from dualkern.data import read_images

STORED = Path(__file__).parents[1] / "fixtures" / "release-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("error:.*other weights")


@pytest.mark.parametrize(("name", "tables"), [("tuned", {2, 3}), ("upgraded", {2})])
def test_a_model_opens_with_its_tables_and_draws_the_same_samples(name, tables):
    model, x_T = dk.load(STORED / name), torch.linspace(-1.5, 1.5, 16).view(1, 1, 4, 4)
    assert set(model.tables) == tables
    assert (model.tables[2].adapter is not None) == (name == "upgraded")
    for steps, wanted in EXPECTED[name].items():
        found = dk.Sampler(model, int(steps), device="cpu")(x_T)
        assert found.flatten().tolist() == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("name", ["pictures", "samples.npz"])
def test_an_interrupted_job_continues(name, tmp_path):
    out = shutil.copytree(STORED, tmp_path / "copy") / name
    sampler = dk.Sampler(dk.load(STORED / "tuned"), 2, device="cpu")
    assert dk.sample_to(sampler, out, 5, seed=3, batch_size=2).drawn == 3
    # Another processor may round a pixel the other way.
    assert np.abs(read_images(out).flatten(1).numpy() - np.array(EXPECTED["job"])).max() <= 1
