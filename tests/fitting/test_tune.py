import json
from pathlib import Path

import pytest
import torch

import dualkern as dk
from dualkern.cli import main
from dualkern.fitting.bands import band_products, distance, nearest_combination
from dualkern.models.sources import BUNDLED
from dualkern.models.tables import read_table, table_paths
from tests import paper
from tests.fused.networks import unet
from tests.helpers import SCHEDULE

QUICK = {"num": 8, "trials": 2}


def gaussian(x, t, center=0.0):
    """The exact estimate for pixels of spread 0.5 around `center`."""
    a = paper.levels(SCHEDULE, t, x).float()
    center = torch.as_tensor(center).view(-1, *[1] * (x.ndim - 1))
    return center + a.sqrt() * 0.25 * (x - a.sqrt() * center) / (0.25 * a + 1 - a)


def gaussian_model(shape=(2, 8, 8), **options):
    return dk.Denoiser(gaussian, SCHEDULE, "sample", shape, **options)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_bands_share_out_an_images_energy():
    x = noise(2, 3, 16, 16)
    assert band_products([x], 1, 1.0).sum() == pytest.approx(float(x.square().mean()))
    assert distance(x, x, 1) < 1e-6 and distance(x, -x, 1) == pytest.approx(2**0.5)


@pytest.mark.parametrize("detail", [1.0, 1.2])
def test_a_fit_keeps_the_strength_that_least_squares_would_lose(detail):
    x, known, unknown = noise(3, 8, 1, 32, 32)
    weights = nearest_combination(x, [known], known + unknown, 0.0, 1, detail)
    assert weights.tolist() == pytest.approx([0, detail * 2**0.5], abs=0.11)


@pytest.mark.parametrize(
    ("shape", "channel_dim"), [((2, 8, 8), 1), ((9, 5), -1), ((40, 1), 1), ((1, 5, 6, 7), 1)]
)
def test_a_table_recovers_the_spread_that_two_steps_lose(shape, channel_dim):
    model, x_T = gaussian_model(shape, channel_dim=channel_dim), noise(4, *shape)
    assert (dk.Sampler(model, 2)(x_T) / x_T).max() < 0.4
    record = dk.tune(model, 2, **QUICK)[2].record
    torch.testing.assert_close(dk.Sampler(model, 2)(x_T), 0.5 * x_T, rtol=0.01, atol=0)
    assert record["squared_error"]["tuned"] < 1e-6 < record["squared_error"]["untuned"]


@pytest.mark.parametrize(("guidance", "uncond"), [(1.0, None), (2.0, {})])
def test_conditioning_takes_turns_and_the_table_serves_other_values(guidance, uncond):
    model, x_T = gaussian_model(), noise(4, 2, 8, 8)
    cond = {"center": torch.tensor([-0.5, 0.1, 0.4])}
    dk.tune(model, 3, cond=cond, uncond=uncond, guidance=guidance, **QUICK)
    arguments = x_T, {"center": torch.full((4,), 0.25)}, uncond, guidance
    wanted = dk.Sampler(model, 32)(*arguments)
    tuned, untuned = (dk.Sampler(model, 3, solver)(*arguments) for solver in (None, "unipc"))
    assert (tuned - wanted).norm() < 0.1 * (untuned - wanted).norm()


def test_the_search_improves_the_timesteps():
    first, searched = (dk.tune(dk.load(), 3, num=4, trials=n, rounds=0)[3] for n in (1, 5))
    assert first.timesteps == SCHEDULE.timesteps(3, "tapered") != searched.timesteps
    assert SCHEDULE.alphas_cumprod[searched.timesteps[-1]] >= 0.8  # or the images are grainy
    assert searched.record["distance"]["tuned"] < first.record["distance"]["tuned"]


def test_fitting_all_steps_at_once_comes_nearer_on_held_out_noises():
    alone, together = (dk.tune(dk.load(), 3, num=16, trials=1, rounds=n)[3] for n in (0, 1))
    assert together.timesteps[-1] == alone.timesteps[-1]
    assert together.record["distance"]["tuned"] < 0.95 * alone.record["distance"]["tuned"]


def test_a_table_that_gains_nothing_is_dropped():
    model = dk.Denoiser(lambda x, t: 0 * x + 0.5, SCHEDULE, "sample", (1, 4, 4))
    with pytest.warns(UserWarning, match="no better"):
        dk.tune(model, 2, "out", **QUICK)
    assert not model.tables and not Path("out").exists()


def test_tables_are_saved_with_the_model_and_never_replaced_unasked():
    model = dk.Denoiser(unet(), SCHEDULE, "epsilon", (3, 8, 8), clip=1.0)
    for steps in (1, 2):
        dk.tune(model, steps, "out", num=2, trials=1)
    x_T, loaded = noise(2, 3, 8, 8), dk.load("out")
    assert loaded.tables.keys() == {1, 2}
    torch.testing.assert_close(dk.Sampler(loaded, 2)(x_T), dk.Sampler(model, 2, "tuned")(x_T))

    before = Path("out/tables/2.json").read_bytes()
    with pytest.raises(FileExistsError, match="--overwrite"):
        dk.tune(loaded, 2, "out")
    with pytest.raises(FileExistsError, match="one that holds this model"):
        dk.tune(gaussian_model(), 3, "out", overwrite=True)
    assert Path("out/tables/2.json").read_bytes() == before
    dk.tune(loaded, 2, "out", num=2, trials=1, seed=1, overwrite=True)
    assert dk.load("out").tables[2].record["seed"] == 1

    model.net.conv_in.bias.data += 1
    dk.save(model, "trained-on")
    with pytest.warns(UserWarning, match="fitted to other weights"):
        assert not dk.load("trained-on").tables


def test_a_factorys_tables_are_saved_alone(capsys):
    Path("mine.py").write_text("from tests.fitting.test_tune import gaussian_model")
    tune = "tune mine.py:gaussian_model --steps 2 --num 4 --out tables-alone"
    sample = "sample mine.py:gaussian_model --tables tables-alone --steps 2 --num 2 --out a.npz"
    assert main(tune.split()) == main(sample.split()) == 0
    printed = capsys.readouterr().out
    assert "held-out" in printed and "2 tuned steps" in printed
    assert main(["sample", "tables-alone"]) == 1 and "--tables" in capsys.readouterr().err

    path = Path("tables-alone/tables/2.json")
    path.write_text(path.read_text().replace(',\n "adapter": null', ""))  # the key is optional
    assert "adapter" not in path.read_text() and read_table(path).adapter is None
    path.write_text(json.dumps(json.loads(path.read_text()) | {"image": [1.0]}))
    with pytest.raises(ValueError, match="not a solver's table"):
        dk.load_tables(gaussian_model(), "tables-alone")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"steps": []}, "steps must be"),
        ({"steps": 51}, "from 1 to 50"),
        ({"num": 1}, "num must be"),
        ({"rounds": -1}, "rounds must be"),
        ({"detail": 3}, "detail must be"),
        ({"guidance": 2}, "uncond is required"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        dk.tune(gaussian_model(), **{"steps": 2} | options)


def test_a_model_that_gives_nan_is_named():
    with pytest.raises(FloatingPointError, match="NaN"):
        dk.tune(dk.Denoiser(lambda x, t: x * torch.nan, SCHEDULE, "sample", (1, 4, 4)), 2)


@pytest.mark.filterwarnings("error:.*other weights")
def test_the_bundled_tables():
    model = dk.load()
    cifar10 = [read_table(path) for path in table_paths(BUNDLED / "cifar10")]
    assert model.tables.keys() == {len(table.timesteps) for table in cifar10} == {3, 5, 10}
    wanted = dk.Sampler(model, 32).sample(8)
    tuned, untuned = (dk.Sampler(model, 3, solver).sample(8) for solver in (None, "unipc"))
    assert distance(tuned, wanted, 1) < 0.7 * distance(untuned, wanted, 1)
