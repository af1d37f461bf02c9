"""Each example runs as it stands, and does what it says."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler
from PIL import Image

from tests.fused.networks import unet

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    return run_example


def test_own_training_loop(run):
    samples = run("own_training_loop.py")["samples"]
    assert samples.std(2).mean() < 0.5 * samples.std(3).mean()  # bars run downwards


def test_faster_pipeline(run):
    DDPMPipeline(unet(sample_size=16), DDPMScheduler()).save_pretrained("pipeline")
    names = run("faster_pipeline.py", "pipeline")
    assert 0 < (names["after"] - names["before"]).abs().max() < 1e-3


def test_pictures_to_samples(run):
    Path("pictures").mkdir()
    Image.new("RGB", (50, 40), "red").save("pictures/red.jpg")
    run("pictures_to_samples.py", "pictures", "1")
    assert Image.open("samples-1.png").width >= 4 * 32


def test_inpainting(run):
    names = run("inpainting.py")
    new, old = names["inpainted"], names["pictures"]
    assert torch.equal(new[..., :14, :], old[..., :14, :]) and not torch.equal(new, old)
    assert Image.open("inpainted.png").size == (8 * 28, 3 * 28)


def test_sequences(run):
    names = run("sequences.py")
    assert (torch.stack(names["ends"]) - names["goals"]).abs().max() < 0.2
