"""One picture, however it was saved, as 8-bit pixels of the wanted size."""

import numpy as np
from PIL import ExifTags, Image, ImageOps

Size = tuple[int, int]  # height, width
Range = tuple[int, int]  # the values of black and of white

_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_SIXTEEN_BITS = 0, 65535
_SLACK = 0.01  # of a range, for rounding in whatever made the values


class Ranges:
    """Black and white for pictures of 32 bits, whose files do not say.

    A set is judged as a whole, or a dark picture would get a scale of its own.
    """

    def __init__(self) -> None:
        self._extremes: dict[str, np.ndarray] = {}  # by Pillow's mode

    def include(self, picture: Image.Image) -> None:
        if _is_unscaled(picture):
            values = np.append(self._extremes.get(picture.mode, []), np.asarray(picture))
            self._extremes[picture.mode] = np.array([values.min(), values.max()])
            # Refuses the picture that spoils the range, and no other.
            to_levels(self._extremes[picture.mode], self.of(picture))

    def of(self, picture: Image.Image) -> Range:
        if not _is_unscaled(picture):
            return _SIXTEEN_BITS
        values = self._extremes.get(picture.mode, np.asarray(picture))
        if picture.mode == "F":
            return value_range(values)
        return (0, 255) if values.max() <= 255 else _SIXTEEN_BITS


def _is_unscaled(picture: Image.Image) -> bool:
    # Pillow widens a 16-bit PGM to 32 bits.
    return picture.mode == "F" or (picture.mode == "I" and picture.format != "PPM")


def upright_rgb(picture: Image.Image, ranges: Ranges) -> np.ndarray:
    """(H, W, 3) bytes as a viewer shows them: turned by the EXIF tag, and on white."""
    picture.load()  # turns a TIFF, and drops its tag
    bounds = ranges.of(picture)
    # ImageOps.exif_transpose also writes the tags out again, which fails on many cameras' files.
    if (turn := _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
        picture = picture.transpose(Image.Transpose[turn])
    if picture.mode == "F" or picture.mode.startswith("I"):  # Pillow would clip these at 255
        values = np.asarray(picture)
        grey = to_levels(values, bounds)
        hidden = values == picture.info.get("transparency", np.nan)
        picture = Image.fromarray(np.where(hidden, np.uint8(255), grey))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return np.asarray(picture.convert("RGB"))


def fit(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Scale (H, W, C) bytes until they just cover `size`, and keep the centre."""
    if pixels.shape[:2] == size:
        return pixels
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return np.atleast_3d(np.asarray(ImageOps.fit(picture, size[::-1], Image.Resampling.BICUBIC)))


def value_range(values: np.ndarray) -> Range:
    """The first of the usual ranges that holds the values."""
    if values.dtype.kind == "u" and values.itemsize <= 2:
        return 0, 256**values.itemsize - 1
    low, high = float(values.min()), float(values.max())
    usual = [(0, 1), (-1, 1)] if values.dtype.kind in "fb" else []
    # Small fractions past 1 are standardised images or latents, not very dark pictures.
    if values.dtype.kind != "f" or high > 16:
        usual.append((0, 255))
    for bounds in usual:
        if _holds(bounds, low, high):
            return bounds
    raise ValueError(f"expected pixels from 0 to 255, 0 to 1 or −1 to 1; found {low:g} to {high:g}")


def to_levels(values: np.ndarray, bounds: Range) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    black, white = bounds
    if not _holds(bounds, low := float(values.min()), high := float(values.max())):
        raise ValueError(f"expected pixels from {black} to {white}; found {low:g} to {high:g}")
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)


def channels_last(array: np.ndarray) -> np.ndarray:
    """A view of a stack of pictures as (N, H, W, C)."""
    images = array[..., None] if array.ndim == 3 else array
    if images.ndim == 4 and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size:
        raise ValueError(
            f"expected shape (N, H, W), (N, H, W, C) or (N, C, H, W) with N ≥ 1 and C = 1 or 3; "
            f"found {array.shape}"
        )
    return images


def _holds(bounds: Range, low: float, high: float) -> bool:
    slack = _SLACK * (bounds[1] - bounds[0])
    return bounds[0] - slack <= low and high <= bounds[1] + slack
