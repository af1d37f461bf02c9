import gzip
import struct

import numpy as np
import pytest
import torch

from dualkern.data import read_images, to_bytes, to_signal

GREY = np.random.default_rng(0).integers(0, 256, (5, 4, 8), dtype=np.uint8)
COLOUR = np.stack([GREY, GREY // 2, 255 - GREY], -1)
IDX = b"\0\0\x08\x03" + struct.pack(">3I", *GREY.shape) + GREY.tobytes()


def test_all_256_levels_survive():
    levels = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(to_bytes(to_signal(levels)), levels)


def test_every_array_format_gives_the_same_images(tmp_path):
    (tmp_path / "images-idx3-ubyte").write_bytes(IDX)
    (tmp_path / "images.GZ").write_bytes(gzip.compress(IDX))
    np.save(tmp_path / "a.npy", GREY)
    np.save(tmp_path / "b.npy", GREY[:, None])
    np.savez(tmp_path / "c.npz", GREY[..., None])
    np.savez(tmp_path / "d.npz", labels=np.arange(5), images=GREY)
    for path in tmp_path.iterdir():
        assert np.array_equal(read_images(path), GREY[:, None]), path


def test_resizing_keeps_the_centre(tmp_path):
    wide = np.zeros((1, 16, 64, 3), np.uint8)
    wide[:, :, 16:48] = (10, 20, 30)
    np.save(tmp_path / "wide.npy", wide)
    found = read_images(tmp_path / "wide.npy", size=8)
    assert torch.equal(found, torch.tensor([10, 20, 30]).view(1, 3, 1, 1).expand(1, 3, 8, 8).byte())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("short", IDX[:-1]),
        ("labels", b"\0\0\x08\x01" + bytes(20)),
        ("cut.gz", gzip.compress(IDX)[:-20]),
        ("empty.npy", b""),
        ("floats.npy", GREY / 255),
        ("none.npy", GREY[:0]),
        ("pickle.npy", np.array([{}])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(ValueError, match=f"cannot read images from .*{name}"):
        read_images(path)
