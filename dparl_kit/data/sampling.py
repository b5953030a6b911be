"""The split's random draws. Each ranks by a hash, so it is the same for any row order, machine and library version."""

import hashlib
import os
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd


def shuffled(names: Iterable[str], seed: int, purpose: str) -> list[str]:
    """The names in a random order. Draws for different purposes are independent."""
    return sorted(names, key=lambda name: hashlib.sha256(f"{seed}/{purpose}/{name}".encode()).digest())


def draw_images(table: pd.DataFrame, count: Callable[[int], int], seed: int, purpose: str) -> np.ndarray:
    """A mask of `count(n)` of each class's n images. A larger count draws the same images, and more."""
    paths = table.path.to_numpy()
    drawn = np.zeros(len(table), dtype=bool)
    for label, rows in table.groupby("label", sort=False).indices.items():
        # Names start below the folder that the class's images share, so that moving the data changes nothing.
        start = len(_shared_folder(min(paths[rows]), max(paths[rows])))
        names = [path[start:].replace(os.sep, "/") for path in paths[rows]]
        order = shuffled(set(names), seed, f"{purpose}/{label}")
        chosen = set(order[: count(len(order))])
        drawn[rows] = [name in chosen for name in names]
    return drawn


def _shared_folder(path: str, other: str) -> str:
    """The start of both, up to and with a separator."""
    folder = path[: path.rfind(os.sep) + 1]
    while not other.startswith(folder):
        folder = folder[: folder.rfind(os.sep, 0, -1) + 1]
    return folder
