"""Every backend against the paper's literal equations, and against values worked by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dualkern as dk
from tests import paper
from tests.helpers import (
    DTYPES,
    SCHEDULE,
    assert_all_near,
    assert_near,
    exact,
    full,
    leaves,
    one_pixel,
    random_images,
)

SCHEDULES = [SCHEDULE, dk.Schedule.cosine(), dk.Schedule.linear(50)]
ETAS = st.sampled_from([0.0, 0.3, 1.0])
CLIPS = st.sampled_from([(None, "rederive"), (1.0, "rederive"), (0.7, "keep")])


@st.composite
def problems(draw, dtypes=DTYPES):
    # Two samples, and 64 values each, so that the scale of a result is not down to chance.
    spatial = draw(st.sampled_from([(64,), (67,), (8, 9), (4, 4, 5)]))
    shape = 2, draw(st.sampled_from([1, 2, 3, 4, 9, 17])), *spatial
    out, *images = random_images(shape, seed=draw(st.integers(0, 99)))
    head_dtype = draw(st.sampled_from(dtypes))
    image_dtype = draw(st.sampled_from([head_dtype, torch.float32]))
    tensors = [out.to(head_dtype), *(x.to(image_dtype) for x in images)]
    if draw(st.booleans()):
        tensors = [x.movedim(1, -1).contiguous().movedim(-1, 1) for x in tensors]
    schedule = draw(st.sampled_from(SCHEDULES))
    last = len(schedule) - 1
    t = [draw(st.integers(0, last) | st.just(last)) for _ in range(2)]
    t_prev = [draw(st.integers(-1, x - 1) | st.just(x - 1)) for x in t]
    if draw(st.booleans()):
        return tensors, schedule, t[0], t_prev[0]
    return tensors, schedule, torch.tensor(t), torch.tensor(t_prev)


def on(device, *values):
    return [x.to(device) if isinstance(x, torch.Tensor) else x for x in values]


def assert_near_despite_clip(found, wanted, unclipped):
    """A clipped result is small, but carries the rounding of the large estimate behind it."""
    slack = 4e-7 * float(unclipped.abs().max())
    error = (found.detach().cpu().double() - wanted).abs()
    assert (error <= slack + 4e-6 + torch.finfo(found.dtype).eps * wanted.abs()).all()


@given(problem=problems(), eta=ETAS)
def test_dual_step_and_its_gradients(device, problem, eta):
    tensors, schedule, t, t_prev = problem
    (out, x, up, z), (out64, x64, up64, z64) = leaves(on(device, *tensors)), exact(tensors)
    found = dk.dual_step(out, x, *on(device, t, t_prev), schedule, eta, z)
    wanted = paper.dual_step(out64, x64, t, t_prev, schedule, eta, z64)
    assert found.dtype == x.dtype
    assert_near(found, wanted)
    assert_all_near(
        torch.autograd.grad(found, (out, x, z), up),
        torch.autograd.grad(wanted, (out64, x64, z64), up64),
    )


@given(problem=problems(), eta=ETAS, clipping=CLIPS)
def test_clipped_dual_step(device, problem, eta, clipping):
    (tensors, schedule, t, t_prev), (clip, mode) = problem, clipping
    (out, x, _, z), (out64, x64, _, z64) = on(device, *tensors), exact(tensors)
    found = dk.dual_step(out, x, *on(device, t, t_prev), schedule, eta, z, clip, clip_mode=mode)
    wanted = paper.dual_step(out64, x64, t, t_prev, schedule, eta, z64, clip, mode == "keep")
    unclipped = paper.dual_step(out64, x64, t, t_prev, schedule, eta, z64)
    assert_near_despite_clip(found, wanted.detach(), unclipped.detach())


@given(
    problem=problems(),
    eta=ETAS,
    prediction=st.sampled_from(["epsilon", "sample", "v_prediction", "mean"]),
)
def test_single_output_step_and_its_gradients(device, problem, eta, prediction):
    (packed, *images), schedule, t, t_prev = problem
    tensors = [packed[:, : images[0].shape[1]], *images]
    (out, x, up, z), (out64, x64, up64, z64) = leaves(on(device, *tensors)), exact(tensors)
    found = dk.ddim_step(out, x, *on(device, t, t_prev), schedule, prediction, eta, z)
    wanted = paper.ddim_step(out64, x64, t, t_prev, schedule, prediction, eta, z64)
    assert_near(found, wanted)
    # As one vector: a mean model's step to t − 1 has a gradient of exactly zero for x_t.
    grads = torch.autograd.grad(found, (out, x, z), up)
    wanted_grads = torch.autograd.grad(wanted, (out64, x64, z64), up64)
    assert_near(grads[0], wanted_grads[0])
    assert_near(torch.cat([*grads[1:], up]), torch.cat([*wanted_grads[1:], up64]))


@given(problem=problems())
def test_noising_and_estimating(device, problem):
    tensors, schedule, t, _ = problem
    (out, x, noise, _), (out64, x64, noise64, _) = on(device, *tensors), exact(tensors)
    assert_near(
        dk.q_sample(x, noise, *on(device, t), schedule), paper.q_sample(x64, noise64, t, schedule)
    )
    assert_near(
        dk.dual_x0(out, x, *on(device, t), schedule), paper.dual_x0(out64, x64, t, schedule)
    )


@given(
    problem=problems(), eta=ETAS, reduction=st.sampled_from(["mean", "none"]), masked=st.booleans()
)
def test_step_loss_and_its_gradients(device, problem, eta, reduction, masked):
    tensors, schedule, t, t_prev = problem
    ours, theirs = leaves(on(device, *tensors)), exact(tensors)
    weights = (0.5, torch.tensor([2.0, 3.0]), 7)
    mask = (tensors[3][:, :1] > 0) * 1.5 if masked else None
    x_prev, loss = dk.dual_step_loss(
        *(*ours[:3], *on(device, t, t_prev), schedule, eta, ours[3]),
        *(on(device, *weights), reduction),
        mask=on(device, mask)[0],
    )
    x_t = paper.q_sample(theirs[1], theirs[2], t, schedule)
    wanted_prev = paper.dual_step(theirs[0], x_t, t, t_prev, schedule, eta, theirs[3])
    terms = paper.dual_loss(*theirs[:3], t, t_prev, schedule, eta, weights, mask if masked else 1)
    terms = terms if reduction == "none" else [term.mean() for term in terms]
    assert {term.dtype for term in loss} == {torch.float32}
    assert_all_near([x_prev, *loss], [wanted_prev, *terms])
    up = tensors[3]
    assert_all_near(
        torch.autograd.grad((x_prev, loss.total.sum()), ours, (up.to(device), None)),
        torch.autograd.grad((wanted_prev, terms[0].sum()), theirs, (up.double(), None)),
    )


@given(problem=problems(), term=st.integers(0, 3))
def test_each_term_of_the_loss_and_its_gradient(device, problem, term):
    tensors, schedule, t, _ = problem
    ours, theirs = leaves(on(device, *tensors[:3])), exact(tensors[:3])
    found = dk.dual_loss(*ours, *on(device, t), schedule)[term]
    wanted = paper.dual_loss(*theirs, t, t - 1, schedule)[term].mean()
    assert_near(found, wanted)
    assert_all_near(
        torch.autograd.grad(3 * found, ours),
        torch.autograd.grad(3 * wanted, theirs, materialize_grads=True),
    )


@pytest.mark.parametrize("mode", ["rederive", "keep"])
def test_gradients_through_the_clip(device, mode):
    tensors = random_images()
    (out, x, up, _), (out64, x64, up64, _) = leaves(on(device, *tensors)), exact(tensors)
    found = dk.dual_step(out, x, 200, 50, SCHEDULE, clip=0.8, clip_mode=mode)
    wanted = paper.dual_step(out64, x64, 200, 50, SCHEDULE, clip=0.8, keep=mode == "keep")
    assert_all_near(
        torch.autograd.grad(found, (out, x), up), torch.autograd.grad(wanted, (out64, x64), up64)
    )


@pytest.mark.parametrize(
    ("t", "t_prev", "eta", "clip", "wanted"),
    [
        (499, 399, 0, None, 0.98180387),
        (499, 399, 0, 1, 0.92743972),
        (499, 399, 1, None, 1.53873209),
        (499, 498, 1, None, 0.89944058),
        (999, 799, 0, None, 2.16674365),
        (0, -1, 1, None, 0.57563503),
        (499, 499, 1, None, 0.8),
    ],
)
def test_worked_steps(device, t, t_prev, eta, clip, wanted):
    x_t, z = full(0.8, device), full(1.0, device)
    found = dk.dual_step(one_pixel(device), x_t, t, t_prev, SCHEDULE, eta, z, clip)
    assert found.item() == pytest.approx(wanted, rel=1e-6)


@pytest.mark.parametrize(
    ("t", "mu", "gate_gradient"),
    [
        (0, 0.051019535, 0.025114467),
        (10, 9.7478804e-4, 4.5248345e-4),
        (499, 2.5940195e-6, -1.6659393e-6),
        (999, 3.2280652e-6, -4.7383247e-6),
    ],
)
def test_worked_losses(device, t, mu, gate_gradient):
    out = one_pixel(device).requires_grad_()
    loss = dk.dual_loss(out, full(0.2, device), full(0.1, device), t, SCHEDULE)
    loss.total.backward()
    assert [term.item() for term in loss[1:]] == pytest.approx([0.09, 0.1225, mu], rel=2e-6)
    assert out.grad.flatten().tolist() == pytest.approx([0.6, -0.7, gate_gradient], rel=2e-6)
