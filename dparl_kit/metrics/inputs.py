"""Checking embeddings and labels, and turning them into the tensors that every metric works on."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dparl_kit.errors import UserError

Embeddings = Tensor | np.ndarray
Labels = Iterable[Any]

UNIT_TOLERANCE = 1e-6  # float32 rounding leaves a normalised row's length this close to 1


def unit_rows(queries: Embeddings, gallery: Embeddings | None) -> tuple[Tensor, Tensor | None]:
    """Both as float32 unit rows on one device: a tensor's own, or for arrays a GPU if there is one."""
    devices = [rows.device for rows in (queries, gallery) if isinstance(rows, Tensor)]
    device = devices[0] if devices else torch.device("cuda" if torch.cuda.is_available() else "cpu")
    queries = _normalised(queries, "embeddings" if gallery is None else "queries", device)
    if gallery is None:
        return queries, None
    gallery = _normalised(gallery, "gallery embeddings", device)
    if queries.shape[1] != gallery.shape[1]:
        raise UserError(
            f"The queries have {queries.shape[1]} dimensions and the gallery has {gallery.shape[1]}. "
            "Embed both with the same model."
        )
    return queries, gallery


def class_numbers(
    queries: Tensor, labels: Labels, gallery: Tensor | None, gallery_labels: Labels | None
) -> tuple[Tensor, Tensor]:
    """The classes of the queries and of the gallery, numbered alike. Without a gallery, the queries' twice."""
    if (gallery is None) != (gallery_labels is None):
        raise UserError("Give `gallery` and `gallery_labels` together, or neither.")
    names = _listed(labels, len(queries), "labels")
    if gallery is not None and gallery_labels is not None:
        names += _listed(gallery_labels, len(gallery), "gallery labels")
    numbers = torch.from_numpy(pd.factorize(pd.Series(names, dtype=object))[0]).to(queries.device)
    if missing := int((numbers < 0).sum()):
        raise UserError(f"{missing:,} of the labels are missing (None or NaN). Every embedding needs its class.")
    return numbers[: len(queries)], numbers if gallery is None else numbers[len(queries) :]


def partner_counts(classes: Tensor, gallery_classes: Tensor, among_themselves: bool) -> Tensor:
    """For each query, how many gallery images other than itself are of its class."""
    return torch.bincount(gallery_classes, minlength=len(classes))[classes] - int(among_themselves)


def _listed(labels: Labels, count: int, name: str) -> list[Any]:
    if getattr(labels, "ndim", 1) != 1:
        raise UserError(f"The {name} must be a flat sequence, with one label for each embedding.")
    listed = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(listed) != count:
        raise UserError(f"There are {len(listed):,} {name} for {count:,} embeddings.")
    # A tensor hashes by identity, so a list of them would make every image its own class.
    return [label.item() if isinstance(label, Tensor) else label for label in listed]


def _normalised(rows: Embeddings, name: str, device: torch.device) -> Tensor:
    if not isinstance(rows, Tensor):
        try:
            array = np.asarray(rows, dtype=np.float32, order="C")
        except (TypeError, ValueError) as error:
            raise UserError(f"The {name} must be a matrix of numbers, with a row for each image.") from error
        with warnings.catch_warnings():  # a read-only array is fine: nothing here writes to its input
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            rows = torch.from_numpy(array)
    if rows.ndim != 2 or rows.numel() == 0:
        raise UserError(f"The {name} must be a matrix with a row for each image, not of shape {tuple(rows.shape)}.")
    rows = rows.detach().to(device, torch.float32).contiguous()
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    for cause, bad in (("hold NaN or infinity", ~lengths.isfinite()), ("are all zeros", lengths == 0)):
        if bad.any():
            positions = bad.nonzero()[:, 0]
            raise UserError(
                f"{len(positions):,} of the {name} {cause} (the first is row {int(positions[0])}), "
                "so they cannot be ranked by cosine."
            )
    unit = (lengths - 1).abs() <= UNIT_TOLERANCE
    return rows if unit.all() else rows / lengths.masked_fill(unit, 1)
