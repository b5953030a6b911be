"""Exact nearest neighbours by cosine."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dparl_kit.metrics.inputs import Embeddings, unit_rows


def nearest(queries: Embeddings, gallery: Embeddings | None = None, k: int = 1) -> tuple[Tensor, Tensor]:
    queries, gallery = unit_rows(queries, gallery)
    _, similarities, indices = zip(*ranked(queries, gallery, k, range(len(queries))), strict=True)
    return torch.cat(similarities), torch.cat(indices)


def ranked(queries: Tensor, gallery: Tensor | None, k: int, rows: range) -> Iterator[tuple[slice, Tensor, Tensor]]:
    k = min(k, len(queries) - 1 if gallery is None else len(gallery))
    for start in range(rows.start, rows.stop, 512):
        chunk = slice(start, min(start + 512, rows.stop))
        block = queries[chunk] @ (queries if gallery is None else gallery).T
        if gallery is None:
            block.diagonal(start).fill_(-torch.inf)
        values, indices = block.sort(descending=True, stable=True)
        yield chunk, values[:, :k], indices[:, :k]
