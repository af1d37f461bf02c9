import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from dualkern.data import Images, to_signal

PIXELS = torch.randint(256, (4, 3, 4, 8), generator=torch.Generator().manual_seed(0)).byte()
LABELS = torch.tensor([7, 2, 7, 10])


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: x / 255,
        to_signal,
        lambda x: x.permute(1, 2, 0).numpy(),
        lambda x: Image.fromarray(x.permute(1, 2, 0).numpy()),
    ],
    ids=["bytes", "0 to 1", "-1 to 1", "array", "picture"],
)
def test_every_kind_of_item_gives_the_same_images(convert):
    alone = [convert(x) for x in PIXELS]
    pairs = list(zip(alone, LABELS, strict=True))
    assert torch.equal(Images(alone).read(range(4)), PIXELS)
    for items in (pairs, [{"image": x, "label": int(y)} for x, y in pairs]):
        images = Images(items, labelled=True)
        assert torch.equal(images.read([3, 0]), PIXELS[[3, 0]])
        assert (images.classes, images.labels.tolist()) == (["2", "7", "10"], [1, 0, 1, 2])


def test_a_dataset_may_name_its_classes():
    dataset = TensorDataset(PIXELS, torch.tensor([1, 0, 1, 1]))
    dataset.classes = ["cat", "dog"]
    assert Images(dataset, labelled=True).classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([], "no images"),
        (iter(PIXELS), "__len__"),
        (TensorDataset(to_signal(PIXELS) * 2.5, LABELS), "found -2.5 to 2.5"),
        (TensorDataset(PIXELS * torch.nan, LABELS), "found nan"),
        (TensorDataset(PIXELS), "an image and one label"),
        ([np.zeros((4, 8, 8))], "item 0"),
    ],
)
def test_a_bad_dataset_is_refused(dataset, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Images(dataset, labelled=True)
