"""Folders as people have them."""

import os
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from dualkern.data import Images, read_images
from dualkern.data import images as sets

RED, WHITE = [255, 0, 0], [255, 255, 255]
NOISE = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)


def put(path, picture, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(path, **options)


def pixels(folder, size=None):
    return read_images(folder, size).permute(0, 2, 3, 1).numpy()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_exif_rotation_puts_the_red_side_on_top(tmp_path, name):
    picture = np.zeros((16, 32, 3), np.uint8)
    picture[:, :16] = RED
    put(tmp_path / name, picture, exif=turned(6))
    (found,) = pixels(tmp_path)
    assert found.shape == (32, 16, 3)
    assert found[:12, :, 0].min() > 240 and found[20:].max() < 15


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_even_beside_a_malformed_tag(tmp_path, orientation):
    put(tmp_path / "sound/a.png", NOISE[:4], exif=turned(orientation))
    wanted = ImageOps.exif_transpose(Image.open(tmp_path / "sound/a.png"))
    # The orientation, and a resolution that is text where a fraction belongs.
    tags = struct.pack("<HHII", 0x0112, 3, 1, orientation) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    put(tmp_path / "odd/a.png", NOISE[:4], exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4))
    assert np.array_equal(pixels(tmp_path), [wanted] * 2)


def test_transparency_is_put_on_white(tmp_path):
    put(tmp_path / "a.png", np.array([[[255, 0, 0, 0], [255, 0, 0, 255]]], np.uint8))
    palette = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    palette.putpalette([0, 0, 255, *RED])
    put(tmp_path / "b.gif", palette, transparency=0)
    put(tmp_path / "c.png", np.array([[[1, 2, 3], RED]], np.uint8), transparency=(1, 2, 3))
    assert pixels(tmp_path).tolist() == [[[WHITE, RED]]] * 3


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bits_are_scaled(tmp_path, name):
    put(tmp_path / name, np.array([[0, 257, 32896, 65535]], np.uint16))
    assert pixels(tmp_path).ravel().tolist() == [0, 1, 128, 255]


@pytest.mark.parametrize(
    ("dtype", "dark", "whole"),
    [
        (np.int32, [0, 1], [200, 255]),
        (np.int32, [0, 255], [51400, 65535]),
        (np.float32, [0, 1], [200, 255]),
        (np.float32, [0, 0.004], [0.785, 1]),
    ],
)
def test_thirty_two_bits_take_the_range_of_the_whole_set(tmp_path, dtype, dark, whole):
    pictures = [Image.fromarray(np.array([row], dtype)) for row in (dark, whole)]
    for index, picture in enumerate(pictures):
        put(tmp_path / f"{index}.tif", picture)
    for data in (tmp_path, pictures):
        assert Images(data).read([0, 1]).flatten().tolist() == [0, 1, 200, 255]


def test_a_picture_in_no_usual_range_is_the_one_named(tmp_path):
    put(tmp_path / "a.tif", np.array([[0, 255]], np.int32))
    put(tmp_path / "b.tif", np.array([[0, 10**6]], np.int32))
    with pytest.raises(ValueError, match=r"b\.tif: expected pixels"):
        Images(tmp_path)


def test_a_dark_sixteen_bit_pgm_stays_dark(tmp_path):
    put(tmp_path / "a.pgm", np.array([[0, 255]], np.uint16))
    assert pixels(tmp_path).ravel().tolist() == [0, 1]


@pytest.mark.parametrize("link", ["cats", "001.Albatross", "dogs/more", "dogs/b.png"])
def test_a_dangling_link_is_named(tmp_path, link):
    put(tmp_path / "dogs/a.png", NOISE)
    (tmp_path / link).symlink_to("/unmounted")
    with pytest.raises(FileNotFoundError, match=f"{link} is a link to /unmounted"):
        Images(tmp_path)


def test_a_class_without_images_is_named(tmp_path):
    put(tmp_path / "dogs/a.png", NOISE)
    (tmp_path / "cats").mkdir()
    with pytest.warns(UserWarning, match="cats holds no images"):
        assert Images(tmp_path, labelled=True).classes == ["dogs"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.HEIC", "HEIC.*convert it"), ("a.jpg", "HEIC.*convert it"), ("a.cr3", "cr3 files are not")],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64))
    with pytest.raises(ValueError, match=message):
        Images(tmp_path)


def test_cmyk_is_converted(tmp_path):
    put(tmp_path / "a.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)))
    assert pixels(tmp_path)[0, 0, 0].tolist() == RED


def test_junk_is_not_counted(tmp_path):
    for name in ("a.png", "B.JPG", ".ipynb_checkpoints/c.png", "run/samples/0001000.png"):
        put(tmp_path / name, NOISE)
    for name in ("._a.png", ".DS_Store", "Thumbs.db", "notes.txt", "run/dualkern.json"):
        (tmp_path / name).write_text("junk")
    (tmp_path / "circle").symlink_to(tmp_path)
    assert len(Images(tmp_path)) == 2


def test_a_messy_folder_equals_its_clean_twin(tmp_path):
    grey = NOISE[..., 0]
    palette = Image.fromarray(NOISE).quantize(16)
    twins = {
        "chat/a.BMP": (NOISE, NOISE, {}),
        "chat/B.png": (np.rot90(NOISE), NOISE, {"exif": turned(6)}),
        "chat/c c.TIFF": (grey.astype(np.uint16) * 257, np.dstack([grey] * 3), {}),
        "chat/deeper/d.gif": (palette, palette.convert("RGB"), {}),
        unicodedata.normalize("NFD", "été/é.webp"): (NOISE, NOISE, {"lossless": True}),
        "猫/f.png": (np.dstack([NOISE, np.full_like(grey, 255)]), NOISE, {}),
        "猫/g.jpg": (np.pad(NOISE, ((0, 0), (4, 4), (0, 0))), NOISE, {"format": "png"}),
        os.fsdecode(b"\xe7\x8c\xab/h\xff.png"): (NOISE, NOISE, {}),
    }
    for index, (name, (messy, clean, options)) in enumerate(twins.items()):
        put(tmp_path / "messy" / name, messy, **options)
        top = unicodedata.normalize("NFC", name.partition("/")[0])
        put(tmp_path / "clean" / top / f"{index}.png", clean)
    messy, clean = (Images(tmp_path / name, 8, labelled=True) for name in ("messy", "clean"))
    assert torch.equal(messy.held, clean.held) and messy.description == clean.description
    assert messy.classes == ["chat", "été", "猫"]
    assert messy.labels.tolist() == [0, 0, 0, 0, 1, 2, 2, 2]


def test_grey_pictures_have_one_channel_however_they_were_saved(tmp_path):
    put(tmp_path / "a.png", NOISE[..., 0])
    put(tmp_path / "b.png", NOISE[..., [0, 0, 0]])
    assert np.array_equal(pixels(tmp_path), [NOISE[..., :1]] * 2)
    assert Images(tmp_path, channels=3).held.shape == (2, 3, 8, 8)


def test_shrinking_is_antialiased(tmp_path):
    put(tmp_path / "a.png", (np.indices((64, 96)).sum(0) % 2 * 255).astype(np.uint8))
    assert np.abs(pixels(tmp_path, 8) - 127.5).max() < 2


def test_mixed_or_large_sizes_take_the_default(tmp_path):
    put(tmp_path / "a.png", NOISE)
    assert Images(tmp_path, default_size=(4, 4)).shape == (3, 8, 8)
    put(tmp_path / "large/b.png", Image.new("RGB", (300, 300), "red"))
    assert Images(tmp_path / "large", default_size=(4, 4)).shape == (3, 4, 4)
    assert Images(tmp_path, default_size=(4, 4)).shape == (3, 4, 4)
    with pytest.raises(ValueError, match="differ in size"):
        Images(tmp_path)


@pytest.mark.parametrize("limit", [0, sets.HELD_BYTES])
@pytest.mark.parametrize("kept", [0, 0.8])
def test_a_truncated_jpeg_is_named_at_once(tmp_path, monkeypatch, limit, kept):
    monkeypatch.setattr(sets, "HELD_BYTES", limit)
    put(tmp_path / "a.png", NOISE)
    put(tmp_path / "cut.jpg", np.tile(NOISE, (16, 16, 1)))
    whole = (tmp_path / "cut.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(ValueError, match=r"cannot read .*cut\.jpg"):
        Images(tmp_path, 8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, side):
    put(tmp_path / "huge.png", NOISE)
    small = (tmp_path / "huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">2I", side, side) + small[24:29]
    crc = struct.pack(">I", zlib.crc32(header))
    (tmp_path / "huge.png").write_bytes(small[:12] + header + crc + small[33:])
    with pytest.raises(ValueError, match=r"huge\.png.* limit of 80,000,000 pixels"):
        Images(tmp_path, 8)


def test_an_empty_folder_and_an_image_without_a_class_are_errors(tmp_path):
    with pytest.raises(ValueError, match="holds no images"):
        Images(tmp_path)
    put(tmp_path / "cat/a.png", NOISE)
    put(tmp_path / "stray.png", NOISE)
    with pytest.raises(ValueError, match=r"stray\.png has no class"):
        Images(tmp_path, labelled=True)
