"""Images in a folder and its sub-folders."""

import os
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from .pictures import Size, fit, upright_rgb

MAX_PIXELS = 80_000_000
# HEIC needs a plug-in. It is listed so that such photographs are named, not passed over.
SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".avif", ".heic", ".heif"}
    | {".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".jp2"}
)
_JUNK = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_DECODERS = min(8, os.cpu_count() or 1)


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        names = sorted((path.relative_to(root) for path in _walk(root, ())), key=_by_name)
        self.names = [str(name) for name in names]
        if not names:
            raise ValueError(f"{root} holds no images, such as .png or .jpg files")
        # The headers alone, so that an oversized picture is refused before any is decoded.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            sizes = {_upright_size(root / name) for name in names}
        self.size = sizes.pop() if len(sizes) == 1 else None

    def __len__(self) -> int:
        return len(self.names)

    def read(self, indices: Sequence[int], size: Size) -> np.ndarray:
        def decode(index: int) -> np.ndarray:
            with _opened(self.root / self.names[index]) as picture:
                return fit(upright_rgb(picture), size)

        with ThreadPoolExecutor(_DECODERS) as pool:
            return np.stack(list(pool.map(decode, indices)))

    def labels(self) -> tuple[list[str], np.ndarray]:
        tops = []
        for top, *rest in (Path(name).parts for name in self.names):
            if not rest:
                raise ValueError(
                    f"{self.root / top} has no class; put each image in its class's sub-folder"
                )
            tops.append(unicodedata.normalize("NFC", top))
        index = {name: place for place, name in enumerate(dict.fromkeys(tops))}
        return list(index), np.array([index[top] for top in tops])


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    # A link may lead in a circle, and a run's own sample grids are not data.
    if folder.resolve() in above or (folder / "dualkern.json").exists():
        return
    for path in folder.iterdir():
        if path.name.startswith(_JUNK):
            continue
        if path.is_dir():
            yield from _walk(path, (*above, folder.resolve()))
        elif path.suffix.lower() in SUFFIXES:
            yield path


def _by_name(name: Path) -> tuple[list[str], Path]:
    """The same order whatever the letter case, the format, or the system that wrote the names."""
    return [unicodedata.normalize("NFC", x).casefold() for x in name.with_suffix("").parts], name


def _upright_size(path: Path) -> Size:
    with _opened(path) as picture:
        width, height = picture.size
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # A PNG's own getexif would decode it, and a TIFF's size is upright already.
        orientation = Image.Image.getexif(picture).get(ExifTags.Base.Orientation)
        turned = orientation in (5, 6, 7, 8) and picture.format != "TIFF"
        return (width, height) if turned else (height, width)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_formats()) as picture:
            yield picture
    except Image.DecompressionBombError:
        raise ValueError(f"{path} is over the limit of {MAX_PIXELS:,} pixels; shrink it") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"cannot read {path}: {error}; replace or remove it") from error


@cache
def _formats() -> list[str]:
    """Whatever a file holds, it never reaches a decoder that starts another program."""
    return sorted({kind for end, kind in Image.registered_extensions().items() if end in SUFFIXES})
