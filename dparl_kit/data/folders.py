"""Finding the images in a folder, and reading classes and splits from the names of its subfolders."""

import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from dparl_kit.data.images import SUFFIXES
from dparl_kit.data.manifest import SPLITS
from dparl_kit.errors import UserError, listing

SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def scan(folder: Path) -> tuple[dict[str, tuple[str, ...]], list[str]]:
    """Each image below `folder`, in sorted order, with the subfolders that lead to it; and what was ignored."""
    ignored: list[str] = []

    def walk(here: str, parts: tuple[str, ...], above: frozenset[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
        above |= {os.path.realpath(here)}
        for entry in sorted(os.scandir(here), key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
                ignored.append(entry.path)
            elif entry.is_dir():
                if os.path.realpath(entry.path) in above:  # a link that leads in a circle
                    ignored.append(entry.path)
                else:
                    yield from walk(entry.path, (*parts, entry.name), above)
            elif entry.name.lower().endswith(SUFFIXES):
                yield entry.path, parts
            elif entry.is_symlink() and not Path(entry).suffix and not Path(entry).exists():
                raise UserError(f"{entry.path} links to {Path(entry).readlink()}, which is missing.")
            else:
                ignored.append(entry.path)

    try:
        images = dict(walk(str(folder), (), frozenset()))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not images:
        raise UserError(f"No images in {folder}. These endings are read: {', '.join(SUFFIXES)}.")
    if garbled := [path for path in images if _printable(path) != path]:
        raise UserError(f"Rename these files, whose paths are not UTF-8:\n{listing(map(_printable, garbled))}")
    return images, [_printable(path) for path in ignored]


def read_folder(folder: Path) -> tuple[pd.DataFrame, list[str]]:
    """A folder of classes, or of splits that hold classes, and what was ignored. Loose images get the label ""."""
    images, ignored = scan(folder)
    places = set(images.values())
    tops = {parts[0] for parts in places if parts}
    splits = {name for name in tops if name.lower() in SPLITS}
    # One such name among others is a class: trains are also vehicles.
    if len(splits) > 1 and splits != tops and any(len(parts) > 1 and parts[0] in splits for parts in places):
        raise UserError(
            f"{folder} has the split folders {', '.join(sorted(splits))}, and beside them images in these folders. "
            f"Move them away, or write a manifest:\n{listing(sorted(tops - splits))}"
        )
    if not splits or splits != tops:
        return labelled(images), ignored
    table = labelled(images, depth=1)
    table["split"] = [SPLITS[parts[0].lower()] if parts else "train" for parts in images.values()]
    return table, ignored


def labelled(images: dict[str, tuple[str, ...]], depth: int = 0) -> pd.DataFrame:
    """Label each image by its subfolder at `depth`."""
    labels = [parts[depth] if len(parts) > depth else "" for parts in images.values()]
    return pd.DataFrame({"path": list(images), "label": pd.Series(labels).str.normalize("NFC")})


def _printable(path: str) -> str:
    return path.encode(errors="replace").decode()
