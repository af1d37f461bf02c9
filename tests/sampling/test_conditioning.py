"""Conditioning with one row, and conditioning that is nested."""

import pytest
import torch

import dualkern as dk
from tests.fused.networks import text_unet
from tests.helpers import SCHEDULE, SmallNet, assert_near
from tests.sampling.test_graphs import captures, where  # noqa: F401


class Nested(SmallNet):
    def forward(self, x, t, added):
        first, (second, gain) = added["first"], added["more"]
        assert len(first) == len(second) == len(x) and first.dtype is second.dtype is x.dtype
        return super().forward(x, t, gain * first + second)


def nested(first, second):
    return {"added": {"first": first, "more": [second, 0.5]}}


def model_of(net):
    return dk.Denoiser(net, SCHEDULE, shape=(3, 4, 8), clip=2.0)


@pytest.mark.parametrize("call", ["__call__", "trace"])
def test_one_negative_prompt_serves_a_batch(call):
    model = dk.Denoiser(text_unet(), SCHEDULE, "sample")
    x_T, prompts, negative = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 24), torch.randn(1, 5, 24)
    run = getattr(dk.Sampler(model, 1), call)
    one, each = (
        run(x_T, {"encoder_hidden_states": prompts}, {"encoder_hidden_states": rows}, 3.0)[0]
        for rows in (negative, negative.repeat(2, 1, 1))
    )
    assert torch.equal(one, each)


def test_nested_tensors_are_split_into_batches_and_replayed(where, captures):  # noqa: F811
    sampler = dk.Sampler(model_of(Nested().to(where)), 2)
    flat = dk.Sampler(model_of(SmallNet().to(where)), 2, graph=False)
    for shift in (0.25, -1.0):
        labels, one = torch.arange(5.0) + shift, torch.tensor([shift])
        found = sampler.sample(5, 0, 2, nested(labels, one), nested(one, one), 2.0)
        wanted = flat.sample(5, 0, 5, {"label": labels / 2 + one}, {"label": 1.5 * one}, 2.0)
        assert_near(found, wanted)
    assert len(captures) == 1


def test_nested_tensors_follow_a_half_precision_network():
    cond, sampler = nested(torch.ones(1), torch.ones(1)), dk.Sampler(model_of(Nested().half()), 1)
    assert sampler.sample(2, cond=cond).isfinite().all()


def test_a_nested_tensor_with_other_rows_is_named():
    with pytest.raises(ValueError, match="added must have 1 or 4 rows; got 2"):
        dk.Sampler(model_of(Nested()), 1).sample(4, 0, 2, nested(torch.ones(2), torch.ones(1)))


@pytest.mark.filterwarnings("ignore:the 2-step table")
def test_tuning_repeats_the_rows_of_nested_tensors():
    labels, options = torch.arange(3.0), {"num": 4, "trials": 1, "rounds": 0, "batch_size": 4}
    found = dk.tune(model_of(Nested()), 2, cond=nested(labels, torch.zeros(1)), **options)
    wanted = dk.tune(model_of(SmallNet()), 2, cond={"label": labels / 2}, **options)
    torch.testing.assert_close(found[2].weights, wanted[2].weights)
