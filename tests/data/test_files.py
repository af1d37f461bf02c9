import gzip
import re
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from dualkern.data import Images, read_images, to_bytes, to_signal
from dualkern.data import images as sets
from tests.data.disks import full_disk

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
    np.savez_compressed(tmp_path / "e.npz", x_test=GREY[:1], x_train=np.asfortranarray(GREY))
    for index, values in enumerate([GREY / 255, GREY / 127.5 - 1, GREY * 1.0, GREY.astype(">i8")]):
        np.save(tmp_path / f"{index}.npy", values)
    np.save(tmp_path / "deep.npy", GREY.astype(np.uint16) * 257)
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
        ("latents.npy", GREY / 64 - 2),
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


def test_labels_come_from_the_archive_or_the_idx_file_beside(tmp_path):
    labels = np.array([3, 0, 3, 1, 0], np.uint8)
    np.savez(tmp_path / "a.npz", images=GREY, labels=labels)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(IDX)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\5" + labels.tobytes())
    for name in ("a.npz", "train-images-idx3-ubyte"):
        images = Images(tmp_path / name, labelled=True)
        assert (images.classes, images.labels.tolist()) == (["0", "1", "3"], [2, 0, 2, 1, 0])
    np.save(tmp_path / "b.npy", GREY)
    np.savez(tmp_path / "c.npz", images=GREY)
    np.savez(tmp_path / "d.npz", images=GREY, labels=labels[:4])
    for name in ("b.npy", "c.npz", "d.npz"):
        with pytest.raises(ValueError, match=f"cannot read labels from .*{name}"):
            Images(tmp_path / name, labelled=True)


@pytest.mark.parametrize("name", ["large.npy", "large.npz"])
def test_a_large_file_streams_in_little_memory(tmp_path, monkeypatch, name):
    def mapped_bytes():
        status = Path("/proc/self/status").read_text()
        return sum(int(kb) << 10 for kb in re.findall(r"Rss(?:File|Shmem):\s*(\d+)", status))

    monkeypatch.setattr(sets, "HELD_BYTES", 1 << 20)
    size = 96 << 20
    (np.save if name.endswith("y") else np.savez)(tmp_path / name, np.ones((8192, 64, 64, 3), "u1"))
    before = mapped_bytes()
    tracemalloc.start()  # sees NumPy's arrays
    images = Images(tmp_path / name)
    assert images.held is None and images.read([8191, 0]).eq(1).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 5 and mapped_bytes() - before < size / 5


def test_a_full_temporary_folder_is_named(tmp_path):
    np.savez(path := tmp_path / "a.npz", np.zeros((4, 8, 8), np.uint8))
    Images(path)  # finds the temporary folder, by writing to it
    with full_disk(), pytest.raises(OSError, match=r"no room to unpack .*set TMPDIR"):
        Images(path)
