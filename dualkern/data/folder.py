"""Images in a folder and its sub-folders."""

import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from .pictures import Ranges, Size, fit, upright_rgb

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
        self.root, self._ranges = root, Ranges()
        files = [path.relative_to(root) for path in _walk(root, ())]
        names = sorted((name for name in files if name.suffix.lower() in SUFFIXES), key=_by_name)
        self.names = [str(name) for name in names]
        if not names:
            kinds = Counter(name.suffix.lower() for name in files if name.suffix).most_common(1)
            unread = f"; {kinds[0][0]} files are not read" if kinds else ""
            raise ValueError(f"{root} holds no images, such as .png or .jpg files{unread}")
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            sizes = {self._examine(root / name) for name in names}
        self.size = sizes.pop() if len(sizes) == 1 else None

    def _examine(self, path: Path) -> Size:
        with _opened(path) as picture:
            size = _upright_size(picture)
            self._ranges.include(picture)
        return size

    def __len__(self) -> int:
        return len(self.names)

    def read(self, indices: Sequence[int], size: Size) -> np.ndarray:
        def decode(index: int) -> np.ndarray:
            with _opened(self.root / self.names[index]) as picture:
                return fit(upright_rgb(picture, self._ranges), size)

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
        for folder in sorted(self.root.iterdir()):
            named = unicodedata.normalize("NFC", folder.name) in index
            if folder.is_dir() and not (named or folder.name.startswith(_JUNK) or _is_run(folder)):
                warnings.warn(f"{folder} holds no images, so it is not a class", stacklevel=2)
        return list(index), np.array([index[top] for top in tops])


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    # A link may lead in a circle, and a run's own sample grids are not data.
    if folder.resolve() in above or _is_run(folder):
        return
    for path in folder.iterdir():
        if path.name.startswith(_JUNK):
            continue
        if path.is_dir():
            yield from _walk(path, (*above, folder.resolve()))
        elif path.is_symlink() and not path.exists():  # it may have led to a whole class
            raise FileNotFoundError(
                f"{path} is a link to {path.readlink()}, which is missing; mend or remove it"
            )
        else:
            yield path


def _is_run(folder: Path) -> bool:
    return (folder / "dualkern.json").exists()


def _by_name(name: Path) -> tuple[list[str], Path]:
    """The same order whatever the letter case, the format, or the system that wrote the names."""
    return [unicodedata.normalize("NFC", x).casefold() for x in name.with_suffix("").parts], name


def _upright_size(picture: Image.Image) -> Size:
    """From the header alone, so that an oversized picture is refused before it is decoded."""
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
        if isinstance(error, UnidentifiedImageError) and _is_heic(path):
            raise ValueError(
                f"{path} is a HEIC picture, which Pillow cannot read; convert it to JPEG or PNG"
            ) from error
        raise ValueError(f"cannot read {path}: {error}; replace or remove it") from error


def _is_heic(path: Path) -> bool:
    """Phones also give such files the ending .jpg."""
    with path.open("rb") as file:
        branded = file.read(12)[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1")
    return branded or path.suffix.lower() in (".heic", ".heif")


@cache
def _formats() -> list[str]:
    """Whatever a file holds, it never reaches a decoder that starts another program."""
    return sorted({kind for end, kind in Image.registered_extensions().items() if end in SUFFIXES})
