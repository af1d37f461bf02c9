"""Fitted tables, imposed gates and the choice of a solver."""

import pytest
import torch

import dualkern as dk
from dualkern.models.digest import model_digest
from dualkern.models.tables import Table
from tests import paper
from tests.helpers import SCHEDULE, SmallNet, assert_near, random_images
from tests.sampling.test_graphs import captures, where  # noqa: F401
from tests.sampling.test_solvers import EAGER, close

X_T = random_images()[1]
TIMESTEPS = [500, 400, 300, 200, 100, 10]


def tuned_model(prediction="dual", guidance=1.0):
    net = SmallNet(7 if prediction == "dual" else 3)
    model = dk.Denoiser(net, SCHEDULE, prediction, (3, 4, 8), clip=0.7)
    generator = torch.Generator().manual_seed(0)
    image, weights = (
        torch.rand(shape, generator=generator).double() - 0.3 for shape in [(6,), (6, 4, 3)]
    )
    model.tables[6] = Table(TIMESTEPS, image, weights / 2, 0.7, guidance, model_digest(model), {})
    return model


def by_definition(model, x):
    table, seen = model.tables[6], []
    for t, image, weights in zip(table.timesteps, table.image, table.weights, strict=True):
        out = model(x, torch.tensor([t, t])).detach()
        a = SCHEDULE.alphas_cumprod[t]
        linear = (x - (1 - a).sqrt() * (out[:, 3:6] if out.shape[1] == 7 else out)) / a.sqrt()
        if model.prediction == "dual":
            estimates = [paper.dual_x0(out, x, t, SCHEDULE), out[:, :3], linear]
        else:
            estimates = [linear]
        seen.insert(0, [estimate.clamp(-0.7, 0.7) for estimate in estimates])
        x = image * x + sum(
            weights[back, kind] * estimate
            for back, estimates in enumerate(seen[:4])
            for kind, estimate in enumerate(estimates)
        )
    return x.clamp(-0.7, 0.7)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("prediction", ["dual", "epsilon"])
def test_a_table_runs_as_it_is_defined(device, prediction, layout):
    model = tuned_model(prediction)
    wanted = by_definition(model, X_T.double())
    close(
        dk.Sampler(model, 6, device=device, **EAGER)(X_T.to(device, memory_format=layout)), wanted
    )


@pytest.mark.parametrize("gate", ["learned", "switch:300"])
def test_a_table_or_a_gate_replays_from_one_graph(where, captures, gate):  # noqa: F811
    replayed, eager = (
        dk.Sampler(tuned_model(), 6, device=where, compile=False, graph=graph, gate=gate)
        for graph in (True, False)
    )
    torch.testing.assert_close(replayed.sample(5, batch_size=2), eager.sample(5))
    assert len(captures) == 1


@pytest.mark.parametrize(
    ("options", "solver", "spacing"),
    [
        ({}, "tuned", TIMESTEPS),
        ({"steps": 5}, "unipc", "tapered"),
        ({"solver": "ddim"}, "ddim", "trailing"),
        ({"spacing": "leading"}, "unipc", "leading"),
        ({"timesteps": [9, 1]}, "unipc", [9, 1]),
        ({"eta": 0.5}, "ddim", "trailing"),
        ({"clip": None}, "unipc", "tapered"),
        ({"gate": "x"}, "unipc", "tapered"),
    ],
)
def test_a_table_is_the_default_under_its_own_settings_alone(options, solver, spacing):
    chosen = dk.Sampler(tuned_model(), **{"steps": 6} | options).options
    assert (chosen["solver"], chosen["spacing"]) == (solver, spacing)
    if solver != "tuned" and "solver" not in options:
        with pytest.raises(ValueError, match=r"no table for 5 steps|not fitted for this"):
            dk.Sampler(tuned_model(), solver="tuned", **{"steps": 6} | options)


@pytest.mark.parametrize(("fitted", "other"), [(1.0, 2.0), (2.0, 1.0)])
def test_a_table_serves_its_own_guidance_alone(fitted, other):
    model, branches = tuned_model(guidance=fitted), ({"label": 0.5}, {})
    default, tuned, plain = (dk.Sampler(model, 6, solver) for solver in (None, "tuned", "unipc"))
    assert torch.equal(default(X_T, *branches, fitted), tuned(X_T, *branches, fitted))
    assert torch.equal(
        default.sample(2, 0, 2, *branches, other), plain.sample(2, 0, 2, *branches, other)
    )
    assert not torch.equal(default(X_T, *branches, fitted), plain(X_T, *branches, fitted))
    with pytest.raises(ValueError, match="not fitted for this guidance"):
        tuned(X_T, *branches, other)


@pytest.mark.parametrize(
    ("gate", "weights"),
    [("x", [1, 1, 1]), ("eps", [0, 0, 0]), ("switch:300", [1, 1, 0]), ([0.9, 0.5, 0.2],) * 2],
    ids=str,
)
def test_an_imposed_gate(device, gate, weights):
    net, timesteps, x = SmallNet().double(), [600, 300, 50], X_T.double()
    for t, t_prev, r in zip(timesteps, [300, 50, -1], weights, strict=True):
        x0, eps, _ = net(x, torch.tensor([t, t])).detach().split(3, 1)
        means = [
            paper.ddim_step(head, x, t, t_prev, SCHEDULE, kind)
            for head, kind in [(x0, "sample"), (eps, "epsilon")]
        ]
        x = r * means[0] + (1 - r) * means[1]
    model = dk.Denoiser(SmallNet().to(device), SCHEDULE)
    close(dk.Sampler(model, 3, "ddim", timesteps=timesteps, gate=gate, **EAGER)(X_T.to(device)), x)


def test_the_mean_gate_is_one_weight_a_step_for_every_pixel_and_image():
    model = tuned_model()
    learned, mean = (dk.Sampler(model, 3, gate=gate) for gate in ("learned", "mean"))
    noise = torch.randn(64, 3, 4, 8, generator=torch.Generator().manual_seed(0))
    wanted = learned.trace(noise).gates.flatten(1)
    found = mean.trace(X_T).gates.flatten(1)
    assert (found.std(1) < 1e-6).all() and (wanted.std(1) > 0.01).all()
    torch.testing.assert_close(found[:, 0], wanted.mean(1), rtol=0, atol=0.015)


@pytest.mark.parametrize("gate", ["x0", "switch:", "switch:1001", [0.5], [0, 2, 1], None])
def test_a_bad_gate_is_named(gate):
    with pytest.raises(ValueError, match="gate"):
        dk.Sampler(tuned_model(), 3, gate=gate)


def test_a_single_output_model_has_no_gate():
    with pytest.raises(ValueError, match="only a dual model has a gate"):
        dk.Sampler(tuned_model("epsilon"), 3, gate="x")


def test_a_trace_holds_the_run():
    sampler = dk.Sampler(tuned_model(), 6)
    states, estimates, gates = sampler.trace(X_T)
    assert torch.equal(states[0], X_T) and torch.equal(states[-1], sampler(X_T))
    blend, x0, linear = estimates.unbind(1)
    assert_near(gates * x0 + (1 - gates) * linear, blend)


@pytest.mark.parametrize(
    "schedule",
    [dk.Schedule.cosine(), dk.Schedule.linear(200), dk.Schedule.linear(1000, 1e-4, 0.01)],
)
def test_tapered_steps_fall_on_like_noise_levels_in_any_schedule(schedule):
    assert SCHEDULE.timesteps(5, "tapered") == [826, 528, 297, 132, 33]
    levels = schedule.alphas_cumprod[schedule.timesteps(5, "tapered")]
    assert levels[0] < 0.007 and 0.98 < levels[-1] < 0.996
