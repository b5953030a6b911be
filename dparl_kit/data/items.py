"""Taking apart what a user passes as images (lists, columns, batches, pairs), and giving files to those in memory."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, cast

import numpy as np
import pandas as pd

from dparl_kit.data.images import SUFFIXES, Source, is_picture, open_image
from dparl_kit.data.images.arrays import CHANNELS, Array
from dparl_kit.data.labels import as_text
from dparl_kit.errors import UserError
from dparl_kit.storage import atomic, cache_root

type Item = Source | pd.DataFrame  # a path may be a file's, a folder's or a table's


def unpair(data: object) -> tuple[object, object]:
    """The halves of `(images, labels)`. Anything else is images alone, and its labels are None."""
    if isinstance(data, tuple) and len(data) == 2 and _are_labels(data[1]):
        return data[0], data[1]
    return data, None


def flatten(data: object, label: str = "") -> Iterator[tuple[Item, str]]:
    """Each path, table and picture in `data`, in order, with the label that it is paired with, or ""."""
    if isinstance(data, Mapping) and data.keys() == {"bytes", "path"}:  # an image in Hugging Face's Parquet files
        data = data["bytes"] or data["path"]
    if _is_single(data):
        yield cast(Item, data), label
    elif isinstance(data, str | Mapping) or not (isinstance(data, Iterable) or _is_dataset(data)):
        raise UserError(f"{data!r:.60} is not an image. Give folders, tables, paths, bytes, PIL images or arrays.")
    else:
        for part in cast(Iterable[object], data):
            if isinstance(part, tuple) and len(part) == 2 and _is_label(part[1]):
                yield from flatten(part[0], as_text(part[1]))
            else:
                yield from flatten(part, label)


def as_column(images: Sequence[Item]) -> np.ndarray:
    """One cell for each image. Given a list, pandas would take arrays and tensors apart."""
    return np.fromiter(images, dtype=object, count=len(images))


def store(picture: Source, label: str) -> str:
    """Write a picture that is in memory to a file named by its content, unless that is there, and return the path."""
    if hasattr(picture, "read"):
        file = cast(IO[bytes], picture)
        if file.seekable():
            file.seek(0)
        picture = file.read()
    if isinstance(picture, bytes | bytearray | memoryview):
        path = stored_path(bytes(picture), label, "")  # as it is: the content picks the decoder
        if not path.is_file():
            with atomic(path) as scratch:
                scratch.write_bytes(picture)
    else:
        image = open_image(picture)
        path = stored_path(repr(image.size).encode() + image.tobytes(), label, ".png")
        if not path.is_file():
            with atomic(path) as scratch:
                image.save(scratch, "PNG", compress_level=1)
    return str(path)


def stored_path(content: bytes, label: str, ending: str) -> Path:
    # The label counts, so that one picture under two labels is two files, as it would be in folders.
    name = hashlib.sha256(repr(label).encode() + content).hexdigest()[:32]
    folder = cache_root().absolute() / "pictures"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # the photos may be private
    except OSError as error:
        raise UserError(f"Cannot keep the pictures in {folder}: {error.strerror}. Set DPARL_CACHE.") from error
    return folder / name[:2] / f"{name}{ending}"


def _is_single(data: object) -> bool:
    if isinstance(data, Array):
        return _is_one_picture(data)
    if isinstance(data, str):
        return data != ""
    return isinstance(data, pd.DataFrame) or (not isinstance(data, pd.Series) and is_picture(data))


def _is_one_picture(array: Array) -> bool:
    """Whether the array is one picture, and not a batch of them or a list of paths."""
    if isinstance(array, np.ndarray) and array.dtype.kind in "OSUT":  # objects or text
        return False
    if array.ndim not in (2, 3, 4):
        raise UserError(f"An array of shape {tuple(array.shape)} is neither a picture nor a batch of pictures.")
    if array.ndim == 3:
        return array.shape[0] in CHANNELS or array.shape[2] in CHANNELS  # otherwise a batch of grey pictures
    return array.ndim == 2


def _is_dataset(data: object) -> bool:
    """torch's data sets can be looped over, though they are not `Iterable`."""
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, np.generic)


def _is_label(value: object) -> bool:
    if isinstance(value, str):
        return not value.lower().endswith(SUFFIXES)
    if hasattr(value, "shape"):
        return tuple(value.shape) in ((), (1,))
    return pd.api.types.is_scalar(value) and not isinstance(value, bytes)


def _are_labels(values: object) -> bool:
    if isinstance(values, pd.DataFrame):
        values = values.to_numpy()
    several = isinstance(values, list | tuple | range) or getattr(values, "ndim", 0) > 0
    return several and _is_label(next(iter(cast(Iterable[object], values)), ""))
