import json

import numpy as np
import pytest

from tests.training.runs import NETWORK, PATTERN


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    """With a very small network, and two sets of images."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.json").write_text(json.dumps(NETWORK))
    np.save("pattern.npy", np.stack([PATTERN] * 3))  # fewer than one batch
    images = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), dtype=np.uint8)
    np.savez("data.npz", images=images, labels=np.arange(20) % 2)
