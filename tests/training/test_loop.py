"""What the loop computes."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dualkern as dk
from dualkern import graphs
from dualkern.data import Images
from dualkern.data import images as sets
from dualkern.ranks import ALONE, Ranks
from dualkern.training.batches import batches
from dualkern.training.ema import Ema
from dualkern.training.optimizer import Optimizer
from tests.training.runs import EVERYTHING, PATTERN, VARIATIONAL, finish, logged, state, steps_of

ANYWHERE = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
BOTH_OBJECTIVES = pytest.mark.parametrize("more", [{}, VARIATIONAL], ids=["simple", "bound"])


@ANYWHERE
def test_a_short_run_learns_its_data_even_at_a_slow_decay(where):
    recipe = dk.Recipe(steps=200, batch_size=8, warmup=10, ema_decay=0.9999)
    assert list(dk.train("pattern.npy", "run", recipe, where))[-1].step == 200
    assert [line["step"] for line in logged("run")] == [50, 100, 150, 200]
    images = dk.Sampler(dk.load("run"), 5).sample(4)
    assert (images - torch.from_numpy(PATTERN / 127.5 - 1)).abs().mean() < 0.15


def test_labels_steer_samples_and_dropped_labels_allow_guidance():
    images = np.stack([0 * PATTERN, 0 * PATTERN + 255])
    np.savez("two.npz", images=images, labels=["dark", "light"])
    finish("run", 100, "two.npz", conditional=True, batch_size=16, learning_rate=1e-2)
    model = dk.load("run")
    assert model.classes == ("dark", "light") and model.null_class
    means = dk.Sampler(model, 5).sample(6, guidance=2.0).mean((1, 2, 3))
    assert means[::2].max() < -0.5 and means[1::2].min() > 0.5


@ANYWHERE
def test_the_kernels_follow_the_reference(where):
    fused = finish("a", 24, device=where, learning_rate=1e-3)
    with dk.use_backend("reference"):
        plain = finish("b", 24, device=where, learning_rate=1e-3)
    assert fused == pytest.approx(plain, rel=1e-3 if where == "cpu" else 2e-2)  # cuDNN uses TF32


def test_a_seed_repeats_and_the_callers_generator_is_untouched():
    before = torch.get_rng_state()
    first = finish("a", 3, **EVERYTHING)
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    with torch.no_grad():
        assert first == finish("b", 3, **EVERYTHING) != finish("c", 3, seed=1, **EVERYTHING)


@BOTH_OBJECTIVES
def test_the_objective_compiles_into_the_same_curve(monkeypatch, more):
    # Without Inductor, whose C++ takes a minute to build.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    assert finish("a", 2, compile=True, **more) == pytest.approx(finish("b", 2, **more), rel=1e-4)


def test_uneven_turns_add_up_to_the_whole_batch():
    whole, in_turns = finish("a", 4, accumulate=1), finish("b", 4, accumulate=3)
    assert in_turns == pytest.approx(whole, rel=1e-4)
    assert logged("b") == [pytest.approx(logged("a")[0], rel=1e-4)]
    assert logged("a")[0]["total"] == pytest.approx(np.mean(whole))


@ANYWHERE
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_follows_float32(where, precision):
    options = {"device": where, "weighting": "paper"}
    half, full = finish("a", 4, precision=precision, **options), finish("b", 4, **options)
    assert half != full and half == pytest.approx(full, rel=0.02)
    norms = [logged(run)[0]["gradient_norm"] for run in "ab"]
    assert norms[0] == pytest.approx(norms[1], rel=0.1)


@pytest.mark.parametrize("scales_loss", [False, True])
def test_the_optimizer_is_adam_after_unscaling_and_clipping_and_skips_an_inf(scales_loss):
    ours = torch.nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    optimizer, adam = Optimizer(ours, 1.0, scales_loss), torch.optim.Adam(theirs.parameters(), 0.1)
    for size in (0.1, 30.0, torch.inf, 0.2, 5.0):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = torch.randn_like(other) * size
            mine.grad = other.grad * optimizer.loss_scale
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        if norm.isfinite():
            adam.step()
        torch.testing.assert_close(optimizer.step(0.1), norm)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert optimizer.loss_scale == (2**15 if scales_loss else 1)


def test_the_average_moves_beside_bfloat16_weights():
    layer = torch.nn.Linear(1, 1, bias=False).to(torch.bfloat16)
    layer.weight.data.fill_(1)
    ema = Ema(layer, 0.9999, warm_up=False)
    layer.weight.data.fill_(2)
    for count in range(1000):
        ema.update(count)
    assert ema.module.weight.item() == pytest.approx(1.09517, rel=1e-5)


def draw(steps, ranks=ALONE, **settings):
    images, recipe = Images("data.npz", labelled=True), dk.Recipe(batch_size=8, **settings)
    drawn = list(batches(images, recipe, 1000, range(steps), torch.device("cpu"), ranks))
    return {name: torch.cat([batch[name] for batch in drawn]) for name in drawn[0]}


def test_each_epoch_visits_every_image_once():
    first, second = draw(5)["x0"].split(20)
    assert len(first.unique(dim=0)) == len(second.unique(dim=0)) == 20
    assert not torch.equal(first, second)


def test_flips_and_dropped_labels_come_at_their_rates():
    plain, varied = draw(50, label_dropout=0), draw(50, flips=True, label_dropout=0.25)
    mirrored = (varied["x0"] == plain["x0"].flip(3)).flatten(1).all(1)
    assert torch.equal(varied["x0"][~mirrored], plain["x0"][~mirrored])
    assert 0.4 < mirrored.float().mean() < 0.6
    dropped = varied["class_labels"] != plain["class_labels"]
    assert varied["class_labels"][dropped].eq(2).all() and 0.18 < dropped.float().mean() < 0.32


def test_ranks_split_one_batch_and_share_no_noise():
    whole, first, second = draw(1), draw(1, Ranks(0, 2)), draw(1, Ranks(1, 2))
    assert all(torch.equal(whole[x], torch.cat([first[x], second[x]])) for x in whole)
    assert len(whole["noise"].unique(dim=0)) == 8


def test_a_streamed_set_trains_as_a_held_one_does(monkeypatch):
    held = finish("a", 3, **EVERYTHING)
    monkeypatch.setattr(sets, "HELD_BYTES", 0)
    assert held == finish("b", 3, **EVERYTHING) == finish("c", 3, workers=1, **EVERYTHING)


def test_grids_and_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    finish("run", 5, sample_every=4, tensorboard=True)
    assert [Image.open(path).size for path in Path("run/samples").iterdir()] == [(42, 42)]
    events = EventAccumulator("run/tensorboard").Reload()
    assert [x.value for x in events.Scalars("eps")] == pytest.approx(
        [line["eps"] for line in logged("run")]
    )
    assert events.Tags()["images"] == ["samples"]


@BOTH_OBJECTIVES
def test_nothing_is_read_back_between_lines_of_the_log(more):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            seen.add(op.overloadpacket.__name__)
            return op(*arguments, **options or {})

    seen, steps = set(), steps_of("run", 4, **EVERYTHING | more)
    next(steps)
    with Watch():
        next(steps)
    assert "_fused_adam_" in seen and not seen & {"_local_scalar_dense", "nonzero", "equal"}


class Recording(TorchDispatchMode):
    """Like a CUDA graph, repeats ops on the memory they first saw, with no Python in between."""

    def __init__(self, step, device):
        super().__init__()
        self.calls = []
        with self:
            step()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        out = op(*arguments, **options or {})
        if not op.is_view:
            self.calls.append((op, arguments, options or {}, out))
        return out

    @torch.no_grad()
    def replay(self):
        for op, arguments, options, out in self.calls:
            again = op(*arguments, **options)
            for old, new in zip(tree_leaves(out), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


@ANYWHERE
@BOTH_OBJECTIVES
def test_a_replayed_step_equals_a_plain_one(where, monkeypatch, more):
    real, made = graphs.capture if where == "cuda" else Recording, []
    monkeypatch.setattr(graphs, "capture", lambda *a: made.append(real(*a)) or made[0])
    curves = []
    for captures in (False, True):
        monkeypatch.setattr(graphs, "can_capture", lambda device, answer=captures: answer)
        curves.append(finish(str(captures), 4, device=where, accumulate=2, **EVERYTHING | more))
    assert len(made) == 1 and curves[1] == pytest.approx(curves[0], rel=1e-3)
    moments = [state(run, "optimizer.mean") for run in ("False", "True")]
    assert (moments[1] - moments[0]).norm() < 1e-2 * moments[0].norm()
