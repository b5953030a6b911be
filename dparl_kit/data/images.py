"""Decoding any image to upright 8-bit RGB, and the two ways of resizing it. All of it is safe to call from threads."""

import io
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from tqdm import tqdm

from dparl_kit.errors import UserError

Encoded = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
Source = Encoded | Image.Image

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".avif", ".heic", ".heif", ".hif", ".jp2", ".ppm", ".pgm"),
)
# The content picks the decoder, not the ending. Pillow's other formats stay out: one of them starts Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
# What Pillow's decoders raise on a damaged file.
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, OverflowError, struct.error)
# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the EXIF block, and fails on odd tags in sound photos.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(UserError):
    """An image that cannot be decoded. The message is "<path>: <cause>"."""


def open_image(source: Source) -> Image.Image:
    """The upright 8-bit RGB picture in a path, bytes, a binary file or a PIL image, which is left as it was."""
    return _decode(source)[0]


def scoring_view(source: Source, size: int, crop: float) -> np.ndarray:
    """The short side resized to `round(size / crop)` and the centre `size` pixels cut out: uint8 (size, size, 3).

    Both happen in one bicubic resize of a centred box, so a long thin strip never becomes a huge image.
    """
    image = open_image(source)
    width, height = image.size
    side = min(width, height) * size / round(size / crop)
    box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    return np.array(image.resize((size, size), Image.Resampling.BICUBIC, box=box))


def training_view(source: Source, side: int) -> tuple[np.ndarray, float]:
    """The whole picture squashed to uint8 (side, side, 3), and its upright width / height."""
    image, aspect = _decode(source, at_least=side)
    return np.array(image.resize((side, side), Image.Resampling.BICUBIC, reducing_gap=2.0)), aspect


def find_unreadable(paths: list[str]) -> dict[str, str]:
    """Decode every file, and return the cause for each that fails."""

    def cause(path: str) -> str | None:
        try:
            _decode(path, at_least=1)
        except UnreadableImage as error:
            return str(error).removeprefix(f"{path}: ")
        return None

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        causes = tqdm(pool.map(cause, paths), "Checking images", len(paths), leave=False, delay=2)
        return {path: found for found, path in zip(causes, paths, strict=True) if found is not None}


def _decode(source: Source, at_least: int | None = None) -> tuple[Image.Image, float]:
    """The picture and its aspect ratio. With `at_least`, a JPEG may come smaller, down to that many pixels a side."""
    try:
        if isinstance(source, Image.Image):
            return _upright(source, None)
        with _as_file(source) as file:
            return _upright(_identify(file), at_least)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        cause = f"more pixels than the limit of {Image.MAX_IMAGE_PIXELS:,}; scale it down"
        raise UnreadableImage(f"{_name(source)}: {cause}") from error
    except DECODING_ERRORS as error:
        raise UnreadableImage(f"{_name(source)}: {getattr(error, 'strerror', None) or error}") from error


def _as_file(source: Encoded) -> IO[bytes]:
    if isinstance(source, str | os.PathLike):
        return Path(source).expanduser().open("rb")
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if not hasattr(source, "read"):
        raise TypeError(f"expected a path, bytes, a binary file or a PIL image, not {type(source).__name__}")
    if source.seekable():  # from the start, as Pillow does, so that an upload can be read twice
        source.seek(0)
    return io.BytesIO(source.read())


def _name(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "filename", None) or getattr(source, "name", None) or "<image in memory>")


def _identify(file: IO[bytes]) -> Image.Image:
    """Read the header, and no pixels yet."""
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
        start = file.read(12)
    if start[4:8] != b"ftyp":
        raise ValueError("not an image in a supported format, or damaged" if start else "the file is empty")
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise ValueError("reading HEIC needs the package pillow-heif") from error
    file.seek(0)
    return HeifImageFile(file)


def _upright(image: Image.Image, at_least: int | None) -> tuple[Image.Image, float]:
    width, height = image.size
    if not width or not height:
        raise ValueError("the image has no pixels")
    if Image.MAX_IMAGE_PIXELS and width * height > Image.MAX_IMAGE_PIXELS:  # Pillow only warns, up to twice its limit
        raise Image.DecompressionBombError
    # JPEG only: the draft of a HEIC file is its thumbnail, which says nothing about damage to the picture.
    drafted = at_least and image.format in ("JPEG", "MPO") and image.draft("RGB", (at_least, at_least))
    image.load()
    if not drafted:
        width, height = image.size  # a TIFF turns itself as it loads
    orientation = _orientation(image)
    picture = _as_rgb(image)
    if orientation in TURNS:
        picture = picture.transpose(TURNS[orientation])
    picture.info = {}  # or it would be turned again when it is passed back in
    return picture, height / width if orientation in (5, 6, 7, 8) else width / height


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except DECODING_ERRORS:  # broken metadata does not spoil the pixels
        return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    """A new RGB image, with anything transparent laid on white."""
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey values, which Pillow's `convert` would clip to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    # 32-bit files do not say which value is white: take the first usual range that fits, allowing a little overshoot.
    whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    fitting = [(0.0, white) for white in whites if -0.1 * high <= low and high <= 1.1 * white]
    black, white = fitting[0] if fitting else (low, high)
    grey = ((values - black) * (255 / (white - black or 1))).clip(0, 255).round().astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
