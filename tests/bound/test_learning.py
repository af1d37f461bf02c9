"""What the bound teaches a variance and a schedule."""

import pytest
import torch

import dualkern as dk
from dualkern.bound import prior_bits, timestep_bits
from dualkern.evaluation.likelihood import bits_per_dim
from dualkern.learned_schedule import DifferentiableSchedule, LearnedSchedule
from dualkern.sampling.solvers import SOLVERS
from dualkern.training.importance import Importance
from dualkern.training.objective import Objective
from dualkern.training.variational import BoundObjective
from tests.bound import gaussian
from tests.bound.gaussian import SHORT, STD, exact_model, pixels
from tests.helpers import SCHEDULE, SmallNet, assert_all_near, random_images


def fit(objective, weights, steps, rate):
    optimizer, generator = torch.optim.Adam(weights, rate), torch.Generator().manual_seed(0)
    for step in range(steps):
        x0, noise = torch.randn(2, 80, 1, 8, 8, generator=generator)
        quantile = (torch.arange(80) + torch.rand((), generator=generator)) / 80
        optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
        optimizer.zero_grad()
        objective.importance.tallies.zero_()
        objective(STD * x0, noise, quantile).total.backward()
        optimizer.step()
        objective.finish_step()


@pytest.mark.parametrize(("prediction", "kind"), [("dual", "hybrid"), ("epsilon", "vlb")])
def test_a_learned_variance_approaches_the_best(prediction, kind):
    variance = torch.zeros(len(SHORT), requires_grad=True)
    model = exact_model(prediction, SHORT, variance)
    fit(BoundObjective(model, dk.Recipe(objective=kind)), [variance], 150, 0.1)
    small, large = gaussian.variance_range(SHORT)
    before, after = (
        ((large / small) ** ((v - gaussian.best_variance(SHORT)) / 2) - 1).abs().max()
        for v in (0, variance)
    )
    assert before > 0.5 and after < 0.03  # the variance's relative error, at the worst timestep


def test_the_hybrid_objective_leaves_the_mean_to_the_squared_errors():
    out, x0, noise, _ = random_images((4, 3, 4, 4))
    out, quantile = torch.cat([out, noise], 1).requires_grad_(), torch.tensor([0, 0.1, 0.5, 0.9])
    seen = []
    model = dk.Denoiser(lambda x, t: seen.append(t) or out, SCHEDULE, learned_variance=True)
    hybrid = BoundObjective(model, dk.Recipe(learn_variance=True))
    (found,) = torch.autograd.grad(hybrid(x0, noise, quantile).total, out)
    plain = Objective(dk.Denoiser(lambda x, t: out[:, :7], SCHEDULE), "balanced")
    (wanted,) = torch.autograd.grad(plain(x0, noise, seen[0]).total, out)
    weights = 1 / (1000 * hybrid.importance.probabilities()[seen[0]].float())
    torch.testing.assert_close(found[:, :7], wanted[:, :7] * weights.view(-1, 1, 1, 1))
    assert found[:, 7:].flatten(1).any(1).all()


@pytest.mark.parametrize(("weighting", "alike"), [("balanced", True), ("paper", False)])
def test_a_variance_is_taught_as_firmly_at_middle_timesteps_as_at_early_ones(weighting, alike):
    v, x0 = torch.ones(1000, requires_grad=True), torch.zeros(1000, 1, 1, 1)
    objective = BoundObjective(
        exact_model("sample", SCHEDULE, v), dk.Recipe(learn_variance=True, weighting=weighting)
    )
    probabilities = objective.importance.probabilities()
    objective(x0, x0, probabilities.cumsum(0) - probabilities / 2).total.backward()
    pull = v.grad * probabilities
    assert (pull[1:] > 0).all() and (pull[200] > pull[20] / 2) == alike


def test_importance_sampling_keeps_the_mean_and_narrows_the_spread():
    objective = BoundObjective(exact_model("epsilon", SCHEDULE), dk.Recipe(objective="vlb"))
    x0, noise = pixels(4000, 4), random_images((4000, 1, 4, 4), seed=1)[1].double()
    quantile = (torch.arange(4000) + 0.5) / 4000
    a, p = gaussian.levels(SCHEDULE)
    terms = (p / (1 - p) - a / (1 - a)) * gaussian.uncertainty(a) / 1.3862944
    terms[0] = gaussian.expected_reconstruction(SCHEDULE)
    for _ in range(2):
        loss = objective(x0, noise, quantile)
        objective.finish_step()
    assert loss.denoising.item() == pytest.approx(terms[1:].sum().item(), rel=0.03)
    assert loss.reconstruction.item() == pytest.approx(terms[0].item(), rel=0.03)

    def spread(probabilities):
        return ((terms**2 / probabilities).sum() - terms.sum() ** 2).sqrt()

    assert spread(objective.importance.probabilities()) < spread(1e-3) / 10


def test_a_loss_that_is_not_finite_leaves_the_distribution_alone():
    importance = Importance(1000)
    before = importance.probabilities()
    importance.record(torch.tensor([0, 500]), torch.tensor([torch.inf, torch.nan]))
    importance.update()
    assert torch.equal(importance.probabilities(), before) and before.sum() == pytest.approx(1)


def every_op(schedule, out, x0, noise, z):
    t = torch.tensor([0, 1, 3], device=x0.device)
    x_t = dk.q_sample(x0, noise, t, schedule)
    x_prev, loss = dk.dual_step_loss(out, x0, noise, t, t - 1, schedule, 1.0, z)
    estimate = dk.ddim_step(noise, x_t, t, -1, schedule, "mean")
    stays = dk.dual_step(out, x_t, t, t, schedule, 0.5, z)
    bits = timestep_bits(x0, x0 + 0.01 * estimate, z, t, schedule) + prior_bits(x0, schedule)
    return x_t, x_prev, stays, loss.mu, dk.dual_loss(out, x0, noise, t, schedule).total, bits


def test_gradients_reach_a_schedule_through_every_op():
    alpha_bar = torch.tensor([0.99, 0.8, 0.3, 0.01], dtype=torch.float64, requires_grad=True)
    tensors = random_images((3, 1, 1, 2), dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda a: every_op(DifferentiableSchedule(a), *tensors), alpha_bar, fast_mode=True
    )


def test_a_schedule_being_learned_gives_what_its_fixed_form_gives(device):
    learned, tensors = LearnedSchedule(SHORT).to(device), random_images((3, 3, 4, 4), device)
    torch.testing.assert_close(learned.fixed().levels[1:], SHORT.levels[1:], rtol=1e-4, atol=0)
    found, wanted = (every_op(x, *tensors)[:5] for x in (learned(), learned.fixed()))
    assert_all_near(found, wanted)
    with pytest.raises(ValueError, match="t must be from 0 to 39"):
        dk.q_sample(*tensors[1:3], 40, learned())
    with pytest.raises(TypeError, match=r"\.fixed\(\)"):
        dk.Denoiser(SmallNet(), learned())


@pytest.mark.parametrize("size", [1.0, 1000.0])
def test_any_weights_give_a_schedule(size):
    learned, generator = LearnedSchedule(SCHEDULE), torch.Generator().manual_seed(0)
    for _ in range(20):
        learned.heights.data.normal_(std=size, generator=generator)
        learned.ends.data.uniform_(-3, size, generator=generator)
        assert learned.fixed().levels[1:].isfinite().all()


def test_a_learned_schedule_lowers_the_bound_and_serves_every_solver():
    def net(x_t, t):
        a = (-objective.learned.omega()).sigmoid()[t].view(-1, 1, 1, 1)
        return x_t * (a.sqrt() / (1 - a) * gaussian.uncertainty(a)).float()

    model, x0 = dk.Denoiser(net, SHORT, "sample", (1, 8, 8)), pixels().float()
    objective = BoundObjective(model, dk.Recipe(schedule="learned"))
    before = bits_per_dim(model, x0).total.mean()
    fit(objective, objective.parameters(), 60, 0.03)
    after = bits_per_dim(objective.trained_model(), x0).total.mean()
    assert gaussian.bin_bits(x0, STD).mean() < after < before - 0.5
    assert type(model.schedule) is dk.Schedule
    for solver in SOLVERS:
        samples = dk.Sampler(model, 40, solver, "trailing").sample(32)
        assert samples.std() == pytest.approx(STD, rel=0.15)
