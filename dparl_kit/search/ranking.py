"""From query vectors to a gallery's best images or best labels, among the rows that a filter leaves."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dparl_kit.data.labels import as_text
from dparl_kit.errors import UserError, require_one_of
from dparl_kit.search.contents import details_of
from dparl_kit.search.index import Index, Ranking

type Where = Mapping[str, object] | pd.Series | np.ndarray | list[bool]

ENTRIES = 2**22  # of the rankings that are held at once


def rows_where(images: pd.DataFrame, where: Where) -> np.ndarray:
    """`where` gives a value or a list of values for each column, or is a mask with an entry for each image."""
    if isinstance(where, Mapping):
        mask = np.ones(len(images), bool)
        for column, wanted in where.items():
            require_one_of("column", column, list(images))
            values: Any = wanted if pd.api.types.is_list_like(wanted) else [wanted]
            mask &= images[column].isin([as_text(value) for value in values]).to_numpy()
    else:
        mask = np.asarray(where)
        if mask.dtype != bool or mask.shape != (len(images),):
            raise UserError("where must be like {'brand': 'Arla'}, or hold True or False for each of gallery.images.")
    if not mask.any():
        raise UserError("No image in the gallery passes the filter `where`.")
    return np.flatnonzero(mask)


def product_numbers(labels: pd.Series) -> np.ndarray:
    """Equal for the images of one label. An image without a label is a product of its own."""
    return np.where(labels == "", len(labels) + np.arange(len(labels)), pd.factorize(labels)[0])


def best_products(index: Index, queries: np.ndarray, products: np.ndarray, k: int) -> Ranking:
    """The best image of each of the `k` best products, or of all where there are fewer."""
    k = min(k, len(np.unique(products)))
    similarities, rows = np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int64)
    for query, found, found_rows in deep_rankings(index, queries, products, k):
        best = first_of_each(products[found_rows])[:k]
        similarities[query], rows[query] = found[best], found_rows[best]
    return similarities, rows


def deep_rankings(
    index: Index, queries: np.ndarray, products: np.ndarray, k: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each query's position, similarities and rows, down to where `k` products have appeared. In no fixed order."""
    pending, depth = list(range(len(queries))), 16 * k
    while pending:
        too_shallow = []
        step = max(1, ENTRIES // depth)
        for start in range(0, len(pending), step):
            chunk = pending[start : start + step]
            for query, similarities, rows in zip(chunk, *index.search(queries[chunk], depth), strict=True):
                if depth >= len(products) or len(np.unique(products[rows])) >= k:
                    yield query, similarities, rows
                else:
                    too_shallow.append(query)
        pending, depth = too_shallow, 8 * depth


def first_of_each(values: np.ndarray) -> np.ndarray:
    """The positions at which a value appears for the first time, in order."""
    return np.sort(np.unique(values, return_index=True)[1])


def hits_table(
    queries: Sequence[object], images: pd.DataFrame, ranking: Ranking, threshold: float | None
) -> pd.DataFrame:
    """A row for each hit, with the columns that `Gallery.search` describes."""
    similarities, rows = ranking
    k = rows.shape[1]
    names = [
        os.fspath(query) if isinstance(query, str | os.PathLike) else f"#{position}"
        for position, query in enumerate(queries)
    ]
    hits = images.take(rows.ravel()).reset_index(drop=True)
    table = hits[["path", "label"]].copy()
    table.insert(0, "query", np.array(names, object).repeat(k))
    table.insert(1, "rank", np.tile(np.arange(1, k + 1), len(queries)))
    table["similarity"] = similarities.ravel().clip(-1, 1).astype(np.float64)
    table["match"] = pd.NA if threshold is None else table.similarity >= threshold
    return table.astype({"path": str, "match": "boolean"}).join(hits[details_of(hits)])
