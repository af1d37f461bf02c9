import json
from itertools import islice

import numpy as np
import pytest
import torch

import dualkern as dk
from dualkern.training import loop
from dualkern.training.batches import draw_batch
from dualkern.training.ema import Ema
from tests.helpers import SCHEDULE

PATTERN = np.kron([[255, 0], [0, 255]], np.ones((4, 4))).astype(np.uint8)


@pytest.fixture
def data(tmp_path):
    np.save(tmp_path / "data.npy", np.stack([PATTERN] * 3))  # fewer than one batch
    return tmp_path / "data.npy"


def recipe(steps, **changes):
    return dk.Recipe(steps=steps, batch_size=8, warmup=10, **changes)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_short_run_learns_its_data(data, tmp_path, where):
    assert list(dk.train(data, tmp_path / "run", recipe(200), where))[-1].step == 200
    lines = [json.loads(x) for x in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [50, 100, 150, 200]
    images = dk.Sampler(dk.load(tmp_path / "run"), 5).sample(4)
    assert (images - torch.from_numpy(PATTERN / 127.5 - 1)).abs().mean() < 0.15


def test_the_kernels_follow_the_reference_and_a_seed_repeats(data, tmp_path):
    def curve(backend, name, seed=0):
        with dk.use_backend(backend):
            steps = dk.train(data, tmp_path / name, recipe(8, seed=seed))
            return [progress.loss.total.item() for progress in steps]

    fused = curve("cpu", "a")
    assert fused == curve("cpu", "b") != curve("cpu", "c", seed=1)
    assert fused == pytest.approx(curve("reference", "d"), rel=1e-3)


def test_stopping_early_saves_and_a_run_is_never_overwritten(data, tmp_path):
    steps = dk.train(data, tmp_path / "run", recipe(100))
    *_, last = islice(steps, 3)
    steps.close()
    with pytest.raises(FileExistsError):
        next(dk.train(data, tmp_path / "run"))
    assert all(map(torch.equal, dk.load(tmp_path / "run").parameters(), last.model.parameters()))


def test_a_diverging_run_stops_and_keeps_finite_weights(data, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "LOG_EVERY", 5)
    with pytest.raises(FloatingPointError, match="not finite by step 5"):
        list(dk.train(data, tmp_path / "run", recipe(100, learning_rate=1e30)))
    assert all(p.isfinite().all() for p in dk.load(tmp_path / "run").parameters())


def test_a_run_can_be_the_empty_working_folder(data, tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    list(dk.train(data, ".", recipe(1)))
    assert dk.load(".").shape == (1, 8, 8)


def test_a_size_that_the_network_cannot_halve_leaves_no_folder(data, tmp_path):
    with pytest.raises(ValueError, match="multiples of 4"):
        next(dk.train(data, tmp_path / "run", recipe(1, size=10)))
    assert not (tmp_path / "run").exists()


def test_each_epoch_visits_every_image_once():
    images = torch.arange(10, dtype=torch.uint8).view(10, 1, 1, 1)
    drawn = torch.cat([draw_batch(images, 4, 1000, 0, step)[0] for step in range(5)]).view(2, 10)
    assert len(drawn[0].unique()) == len(drawn[1].unique()) == 10
    assert not torch.equal(drawn[0], drawn[1])


def test_the_average_moves_beside_bfloat16_weights():
    model = dk.Denoiser(torch.nn.Linear(1, 1, bias=False), SCHEDULE).to(torch.bfloat16)
    model.net.weight.data.fill_(1)
    ema = Ema(model, 0.9999, warm_up=False)
    model.net.weight.data.fill_(2)
    for _ in range(1000):
        ema.update()
    assert ema.model.net.weight.item() == pytest.approx(1.09517, rel=1e-5)
