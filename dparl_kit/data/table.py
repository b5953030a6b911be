"""The one way in: from whatever a user gives as images and labels, to a table of files or a list of photos."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from dparl_kit.config import IN_MEMORY, InMemory
from dparl_kit.data.files import absolute, as_path, missing_files
from dparl_kit.data.folders import Level, label_images, printable, scan, walk
from dparl_kit.data.images import SUFFIXES, Source, find_unreadable
from dparl_kit.data.items import Item, as_column, flatten, store, unpair
from dparl_kit.data.labels import one_for_each, respell
from dparl_kit.data.manifest import Manifest
from dparl_kit.data.spreadsheets import TABLE_SUFFIXES
from dparl_kit.errors import UserError, listing

type Data = Source | pd.DataFrame | InMemory | Iterable[object]

MANIFESTS = ("manifest.csv", "manifest.tsv", "manifest.xlsx", "manifest.parquet")
DECODE_UP_TO = 2000  # images; more would keep a user waiting for an error


class Listing(NamedTuple):
    """What `list_images` found."""

    table: pd.DataFrame  # absolute path, label ("" for none); split, stage and official where the data gives them
    ignored: list[str]  # the files and folders that were passed over
    folders: list[str]  # those that were given, below any wrappers
    notes: list[str]  # for the user


def list_images(
    data: Data, labels: object = None, *, level: Level | None = None, needs_labels: bool = False, details: bool = False
) -> Listing:
    """The labelled files in folders, tables, paths and pictures, in the order given. The files need not exist.

    `labels` is one for all images or one for each, and can also come as `(images, labels)`. `level` says which of
    nested folders is the class; so does `labels="leaf"` or `"top"`. Pictures in memory are written to files,
    unless they lack labels and the caller `needs_labels`. With `details`, a table's other columns come too.
    """
    items, paired = _items(data)
    if isinstance(labels, str) and labels in ("leaf", "top") and any(_is_folder(item) for item, _ in items):
        level = cast(Level, labels)
        labels = None
    labels = paired if labels is None else labels

    parts = []
    for are_collections, group in groupby(items, key=lambda pair: _is_collection(pair[0])):
        if are_collections:
            parts += [_read_collection(item, label, level, labels is None, details) for item, label in group]
        else:
            parts.append(_list_single_images(list(group)))
    table = _joined([part.table for part in parts])
    if labels is not None:
        table["label"] = one_for_each(labels, len(table))
    table["label"] = respell(table.label.astype(str))
    table["path"] = pd.Series(_as_files(table, needs_labels), dtype=str)
    return Listing(
        table,
        ignored=[path for part in parts for path in part.ignored],
        folders=[folder for part in parts for folder in part.folders],
        notes=[note for part in parts for note in part.notes],
    )


def list_photos(photos: Data) -> list[Source]:
    """Each image that `list_images` would find, in order and with repeats. Nothing is written, and no label read."""
    found: list[Source] = []
    for item, _ in _items(photos)[0]:
        if not _is_collection(item):
            found.append(item)
        elif (manifest := _manifest_of(item)) is not None:
            found += Manifest(manifest).images()
        else:
            found += scan(as_path(cast(str, item)))[0]
    return found


def require_usable(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table, if every image has a class and exists."""
    if problem := describe_unlabelled(table):
        raise UserError(problem)
    if missing := missing_files(table.path.tolist()):
        raise UserError(_describe_missing(missing, sorted(set(table.path.tolist()) - set(missing))))
    return table


def describe_unlabelled(table: pd.DataFrame) -> str:
    """What to do about the images that have no label, or "" if there are none."""
    unlabelled = table.path[table.label == ""].tolist()
    if not unlabelled:
        return ""
    return (
        "These images have no label. Put each in a subfolder named after its class, list them in a table "
        f"({', '.join(TABLE_SUFFIXES)}) of path and label, or give the pair (images, labels). For a public data set, "
        f"its script in data_prep/ writes the table.\n{listing(unlabelled, 5)}"
    )


def _items(data: Data) -> tuple[list[tuple[Item, str]], object]:
    """The paths, tables and pictures in `data`, and the labels that came beside them."""
    value = data.value if isinstance(data, InMemory) else data
    if isinstance(value, str) and value == IN_MEMORY:
        raise UserError("These settings are of a run whose data was given in memory. Give that again, as data=.")
    images, labels = unpair(value)
    items = [(_demo() if isinstance(item, str) and item == "demo" else item, label) for item, label in flatten(images)]
    if len(items) == 1:
        _require_existing(items[0][0])
    return items, labels


def _demo() -> Path:
    from dparl_kit.data.demo.catalogue import demo_manifest

    return demo_manifest()


def _require_existing(item: Item) -> None:
    """Refuse a missing folder or table. Missing images are named later, together with the damaged ones."""
    if not isinstance(item, str | os.PathLike) or _name(item).endswith(SUFFIXES):
        return
    path = as_path(item)
    if os.path.exists(path):  # noqa: PTH110 (never raises, unlike pathlib)
        return
    if path.name == "manifest.csv":
        raise UserError(f"{path} does not exist. For a public data set, its script in data_prep/ writes it.")
    raise UserError(f"{path} does not exist.")


def _name(item: Item) -> str:
    return os.fspath(item).lower() if isinstance(item, str | os.PathLike) else ""


def _is_folder(item: Item) -> bool:
    return isinstance(item, str | os.PathLike) and os.path.isdir(os.path.expanduser(item))  # noqa: PTH111, PTH112


def _is_collection(item: Item) -> bool:
    """Whether this is a table or a folder, and not one image."""
    return isinstance(item, pd.DataFrame) or _name(item).endswith(TABLE_SUFFIXES) or _is_folder(item)


def _manifest_of(collection: Item) -> Path | pd.DataFrame | None:
    if isinstance(collection, pd.DataFrame):
        return collection
    path = as_path(cast(str, collection))
    if not path.is_dir():
        return path
    return next((path / name for name in MANIFESTS if (path / name).is_file()), None)


def _list_single_images(items: list[tuple[Item, str]]) -> Listing:
    images = [absolute(image) if isinstance(image, str | os.PathLike) else image for image, _ in items]
    return Listing(pd.DataFrame({"path": as_column(images), "label": [label for _, label in items]}), [], [], [])


def _read_collection(collection: Item, label: str, level: Level | None, labelled: bool, details: bool) -> Listing:
    labelled = labelled and not label
    source = _manifest_of(collection)
    if source is None:
        folder = as_path(cast(str, collection))
        images, ignored = scan(folder)
        table = pd.DataFrame({"path": list(images), "label": ""})
        if labelled:
            table, folder = label_images(folder, images, level)
        found = Listing(table, ignored, [str(folder)], [])
    else:
        manifest = Manifest(source)
        found = Listing(manifest.table(labelled, details), [], [], manifest.notes)
        if isinstance(source, Path) and _is_folder(collection):
            found = _with_unlisted(found, source)
    return found._replace(table=found.table.assign(label=label)) if label else found


def _with_unlisted(found: Listing, manifest: Path) -> Listing:
    """Add what else lies in the manifest's folder, such as images that came after it was written."""
    listed = {str(manifest), *found.table.path.tolist()}
    ignored = []
    with suppress(UserError):  # a corner that cannot be read is no reason to refuse the manifest
        for path, _ in walk(manifest.parent):
            if path not in listed:
                ignored.append(printable(path))
    notes = list(found.notes)
    if images := [path for path in ignored if path.lower().endswith(SUFFIXES) and not Path(path).name.startswith(".")]:
        notes.append(
            f"{manifest} does not list {len(images):,} image(s) beside it, so they are ignored:\n{listing(images, 3)}"
        )
    return Listing(found.table, ignored, [str(manifest.parent)], notes)


def _joined(tables: list[pd.DataFrame]) -> pd.DataFrame:
    if len(tables) == 1:
        return tables[0]
    table = pd.concat(tables or [pd.DataFrame(columns=["path", "label"])], ignore_index=True)
    if "split" in table:
        table["split"] = table.split.fillna("train")
    if "official" in table:
        table["official"] = table.official.eq(True)
    return table if all("stage" in part for part in tables) else table.drop(columns="stage", errors="ignore")


def _as_files(table: pd.DataFrame, needs_labels: bool) -> list[str]:
    files = table.path.tolist()
    for row, image in enumerate(files):
        if not isinstance(image, str):
            label = table.label.iat[row]
            if needs_labels and not label:
                raise UserError("Pictures in memory need labels: give the pair (images, labels), or a table of both.")
            files[row] = store(image, label)
    return files


def _describe_missing(missing: list[str], present: list[str]) -> str:
    if not present:
        return f"Every file is missing. Paths in a manifest are relative to its folder:\n{listing(missing)}"
    message = f"Missing files ({len(missing):,}):\n{listing(missing, 1000)}"
    if len(present) > DECODE_UP_TO:
        return f"{message}\ncheck_data also finds damaged files."
    # Damaged files would be the next error, so name them now and let one round of mending do.
    if damaged := [f"{path}: {cause}" for path, cause in find_unreadable(present).items()]:
        message += f"\nUnreadable files ({len(damaged):,}):\n{listing(damaged, 1000)}"
    return message


def query_and_gallery(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray | None]:
    """The positions of the queries and of the gallery, which is None where each image is ranked against the others."""
    if "split" not in table or not (table.split == "gallery").any():
        return np.arange(len(table)), None
    return np.flatnonzero(table.split != "gallery"), np.flatnonzero(table.split == "gallery")
