import numpy as np
import pytest
import torch

import dualkern as dk
from dualkern.sampling import guide
from dualkern.sampling.job import sample_to
from tests.helpers import SCHEDULE, SmallNet


def by_class(null_class=True):
    """Draws 0.1 for a cat, 0.2 for "0", and 0.3 without a label."""

    def net(x, t, class_labels):
        return 0 * x + (class_labels.view(-1, 1, 1, 1) + 1) / 10

    classes = {"classes": ["кот", "0"], "null_class": null_class}
    return dk.Sampler(dk.Denoiser(net, SCHEDULE, "sample", (1, 1, 1), **classes), 2)


def test_without_a_label_the_classes_take_turns():
    assert by_class().sample(3, batch_size=2).flatten().tolist() == pytest.approx([0.1, 0.2, 0.1])
    assert by_class()(torch.zeros(2, 1, 1, 1)).flatten().tolist() == pytest.approx([0.1, 0.2])


def test_guidance_leads_away_from_the_null_class():
    assert by_class().sample(2, guidance=3).flatten().tolist() == pytest.approx([-0.3, 0], abs=1e-6)
    with pytest.raises(ValueError, match="label dropout"):
        by_class(null_class=False).sample(2, guidance=3)


@pytest.mark.parametrize(("label", "index"), [("кот", 0), ("0", 1), ("1", 1), (0, 0)])
def test_a_label_is_a_name_before_it_is_an_index(tmp_path, label, index):
    sample_to(by_class(), tmp_path / "a.npz", 3, label=label)
    found = np.load(tmp_path / "a.npz")
    assert found["labels"].tolist() == [index] * 3
    assert found["images"].flatten().tolist() == [[140, 153][index]] * 3


def test_an_unknown_label_lists_the_classes(tmp_path):
    with pytest.raises(ValueError, match="'кот', '0'"):
        sample_to(by_class(), tmp_path / "a.npz", 3, label="2")


def test_classifier_guidance_shifts_the_noise_estimate_by_the_gradient():
    net, spread = SmallNet(3), (1 - SCHEDULE.alphas_cumprod).sqrt().float()

    def shifted(x, t):  # Dhariwal and Nichol 2021, for log p = −‖x − 1‖²/2 at scale 0.5
        return net(x, t) - 0.5 * spread[t].view(-1, 1, 1, 1) * (1 - x)

    model, wanted = (dk.Denoiser(f, SCHEDULE, "epsilon", (3, 4, 4)) for f in (net, shifted))
    guided = guide(model, lambda x, t: -(x - 1).square().sum((1, 2, 3)) / 2, 0.5)
    found, wanted = (dk.Sampler(m, timesteps=[400, 200, 50]).sample(2) for m in (guided, wanted))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
