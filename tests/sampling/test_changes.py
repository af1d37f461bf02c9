"""A sampler follows its model."""

import copy

import accelerate
import pytest
import torch

import dualkern as dk
from tests.fused.networks import error, unet
from tests.helpers import SCHEDULE, SmallNet
from tests.sampling.test_graphs import captures, optimizer_step, where  # noqa: F401
from tests.sampling.test_tables import X_T, tuned_model


def weight(model):
    return model.net.mix.weight.data


def offload(model):
    accelerate.cpu_offload(model.net, torch.device("cpu"), preload_module_classes=["SmallNet"])


OUTDATING = {
    "in_place": lambda m: weight(m).add_(1e-6),
    "one_value": lambda m: weight(m)[5, 1].zero_(),
    "negated": lambda m: weight(m).neg_(),
    "reordered": lambda m: weight(m).copy_(weight(m).flip(0)),
    "optimizer": lambda m: optimizer_step(m.net),
    "cast_and_edited": lambda m: weight(m.bfloat16()).mul_(1.02),
    "not_a_number": lambda m: weight(m)[5, 1].fill_(torch.nan),
    "offloaded": lambda m: (weight(m).mul_(2), offload(m)),
    "more_weights": lambda m: m.net.add_module("extra", torch.nn.Linear(1, 1)),
    "schedule": lambda m: setattr(m, "schedule", dk.Schedule.cosine()),
}


@pytest.mark.parametrize("change", OUTDATING.values(), ids=OUTDATING)
def test_a_table_is_dropped_when_its_model_changes(change):
    model = tuned_model()
    default, tuned = dk.Sampler(model, 6), dk.Sampler(model, 6, "tuned")
    default(X_T)
    change(model)
    with pytest.warns(UserWarning, match="6-step table was fitted to other weights") as caught:
        found = [default(X_T) for _ in range(2)]
    wanted = dk.Sampler(model, 6, "unipc")
    torch.testing.assert_close(found[1], wanted(X_T), rtol=0, atol=0, equal_nan=True)
    assert default.options == wanted.options and len(caught) == 1
    with pytest.raises(ValueError, match="fitted to other weights"):
        tuned(X_T)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_bundled_tables_outlast_moves_and_casts(where):  # noqa: F811
    model = dk.load()
    sampler = dk.Sampler(model, 3, "tuned")
    layouts = [{"memory_format": kind} for kind in (torch.contiguous_format, torch.channels_last)]
    dtypes = [{"dtype": d} for d in (torch.float64, torch.float16, torch.bfloat16, torch.float32)]
    for change in [{"device": where}, *layouts, *dtypes]:
        model.to(**change)
        assert sampler.options["solver"] == "tuned"
    model.schedule = copy.deepcopy(model.schedule)
    assert sampler.sample(1).isfinite().all()


@pytest.mark.filterwarnings("ignore:the 6-step table")
def test_a_table_comes_back_with_its_weights():
    sampler = dk.Sampler(model := tuned_model(), 6)
    wanted, saved = sampler(X_T), copy.deepcopy(model.state_dict())
    optimizer_step(model.net)
    assert sampler.options["solver"] == "unipc"
    model.load_state_dict(saved)
    assert torch.equal(sampler(X_T), wanted)


def test_tables_may_be_removed_and_given():
    sampler = dk.Sampler(model := tuned_model(), 6)
    tables, wanted = dict(model.tables), sampler(X_T)
    model.tables.clear()
    assert torch.equal(sampler(X_T), dk.Sampler(model, 6, "unipc")(X_T))
    assert sampler.timesteps == SCHEDULE.timesteps(6, "tapered")

    same, other = (model.around(SmallNet(), "dual") for _ in range(2))
    weight(other).mul_(2)
    same.tables = other.tables = tables
    assert torch.equal(dk.Sampler(same, 6)(X_T), wanted)
    with pytest.raises(ValueError, match="fitted to other weights"):
        dk.Sampler(other, 6, "tuned")


@pytest.mark.parametrize(
    ("name", "value"),
    [("schedule", dk.Schedule.cosine(500)), ("clip", 0.1), ("prediction", "v_prediction")],
)
def test_a_setting_of_the_model(where, name, value):  # noqa: F811
    model, x_T = dk.Denoiser(SmallNet(3).to(where), SCHEDULE, "sample"), X_T.to(where)
    sampler = dk.Sampler(model, 3)
    before = sampler(x_T)
    setattr(model, name, value)
    assert torch.equal(sampler(x_T), dk.Sampler(model, 3)(x_T))
    assert not torch.equal(sampler(x_T), before)


EDITS = {
    "in_place": lambda net: [p.data.mul_(1.1) for p in net.parameters()],
    "assign": lambda net: net.load_state_dict(
        {name: 1.1 * x for name, x in net.state_dict().items()}, assign=True
    ),
    "hook": lambda net: net.conv_in.register_forward_hook(lambda _, __, out: -out),
}


def edited_run(edit, **options):
    model = dk.Denoiser(unet("ddpm"), SCHEDULE, "sample", (3, 8, 8))

    def after_step(x, t):
        if t >= 0:
            edit(model.net)

    return dk.Sampler(model, 2, after_step=after_step, **options).sample(1)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_in_after_step_holds_from_the_next_step(edit):
    wanted = edited_run(edit, fuse=False)
    assert error(edited_run(edit), wanted) < 1e-5 < error(edited_run(lambda net: None), wanted)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_in_after_step_reaches_a_captured_step(where, edit):  # noqa: F811
    replayed, eager = (edited_run(edit, device=where, graph=graph) for graph in (True, False))
    assert error(replayed, eager) < 1e-5


class Scaled(SmallNet):
    """Reads settings as PEFT's layers do, and writes one as weight_norm does."""

    def __init__(self):
        super().__init__()
        self.gain, self.scaling = 1.0, {"default": 1.0}

    def forward(self, x, t):
        self.last = super().forward(x, t)
        return self.gain * self.scaling["default"] * self.last


def test_a_graph_is_captured_again_only_when_the_model_changes(where, captures):  # noqa: F811
    model, x_T = dk.Denoiser(Scaled().to(where), SCHEDULE), X_T.to(where)
    sampler = dk.Sampler(model, 2)
    for change in (
        lambda: setattr(model.net, "gain", 0.5),
        lambda: model.net.scaling.update(default=3.0),
    ):
        captures.clear()
        change()
        found = [sampler(x_T) for _ in range(2)]
        torch.testing.assert_close(found[1], dk.Sampler(model, 2, graph=False)(x_T))
        assert len(captures) == 1
