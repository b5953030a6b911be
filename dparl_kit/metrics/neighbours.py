"""Exact nearest neighbours by cosine similarity. Among equals, the lowest index comes first."""

from collections.abc import Iterator
from numbers import Integral

import torch
from torch import Tensor
from torch.nn import functional

from dparl_kit.errors import UserError
from dparl_kit.metrics.inputs import Embeddings, unit_rows
from dparl_kit.metrics.tiles import spans, tile_side, tiles

GROUP = 16  # so many neighbouring columns are ruled out at once, by their maximum
STRIP_ENTRIES = 2**26  # these two bound the memory, even when every similarity is the same
CONTENDERS = 2**23

Ranking = tuple[Tensor, Tensor]  # similarities and gallery indices, a row for each query


def nearest(queries: Embeddings, gallery: Embeddings | None = None, k: int = 1) -> Ranking:
    """The similarities and gallery positions of each query's `k` nearest neighbours, best first, as CPU tensors.

    Without a gallery, each query is ranked against the others. A `k` beyond the gallery gives all of it.
    """
    if not isinstance(k, Integral) or k < 1:
        raise UserError(f"`k` must be a whole number of 1 or more, not {k!r}.")
    queries, gallery = unit_rows(queries, gallery)
    if gallery is None and len(queries) == 1:
        raise UserError("A single embedding has no neighbours. Give a gallery, or more embeddings.")
    chunks = [(top.cpu(), where.cpu()) for _, (top, where) in ranked(queries, gallery, k, range(len(queries)))]
    similarities, indices = zip(*chunks, strict=True)
    return torch.cat(similarities).clamp_(-1, 1), torch.cat(indices)


def ranked(queries: Tensor, gallery: Tensor | None, k: int, rows: range) -> Iterator[tuple[slice, Ranking]]:
    """`nearest` for the given `rows` of unit vectors, a chunk of rows at a time."""
    k = min(k, len(queries) - 1 if gallery is None else len(gallery))
    # Merging a long ranking once for every tile would cost more than the products that symmetry saves.
    if gallery is None and len(rows) == len(queries) and _prunable(tile_side(queries.device), k):
        return _by_symmetry(queries, k)
    return _by_strips(queries, gallery, k, rows)


def _by_symmetry(embeddings: Tensor, k: int) -> Iterator[tuple[slice, Ranking]]:
    """Compute only the tiles on and above the diagonal. Each serves its rows and, mirrored, its columns."""
    chunks = spans(range(len(embeddings)), tile_side(embeddings.device))
    similarities = embeddings.new_full((len(embeddings), k), -torch.inf)
    indices = torch.zeros_like(similarities, dtype=torch.long)

    def merge(rows: slice, tile: Tensor, start: int) -> None:
        # A row meets the gallery in order, so a latecomer must beat the last of its best, not just equal it.
        values, columns = _contenders(tile, k, floor=similarities[rows, -1:].nextafter(tile.new_tensor(torch.inf)))
        similarities[rows], indices[rows] = _best(
            torch.cat([similarities[rows], values], dim=1), torch.cat([indices[rows], start + columns], dim=1), k
        )

    for number, chunk in enumerate(chunks):
        for span, tile in tiles(embeddings[chunk], embeddings, chunks, skip=number):
            if span == chunk:
                tile.diagonal().fill_(-torch.inf)  # by index, since a duplicate is as near as the query itself
            else:
                merge(span, tile.T, chunk.start)
            merge(chunk, tile, span.start)
        yield chunk, (similarities[chunk], indices[chunk])


def _by_strips(queries: Tensor, gallery: Tensor | None, k: int, rows: range) -> Iterator[tuple[slice, Ranking]]:
    """Rank a few queries at a time against the whole gallery."""
    targets, side = queries if gallery is None else gallery, tile_side(queries.device)
    width = len(targets) + -len(targets) % GROUP
    most_contenders = 2 * GROUP * k if _prunable(width, k) else width
    height = max(1, min(side, len(rows), STRIP_ENTRIES // width, CONTENDERS // most_contenders))
    buffer = queries.new_full((height, width), -torch.inf)
    for chunk in spans(rows, height):
        strip = buffer[: chunk.stop - chunk.start]
        for span, tile in tiles(queries[chunk], targets, spans(range(len(targets)), side)):
            strip[:, span] = tile
        if gallery is None:
            strip.diagonal(chunk.start).fill_(-torch.inf)
        yield chunk, _best(*_contenders(strip, k, floor=strip.new_full((len(strip), 1), -2.0)), k)


def _prunable(width: int, k: int) -> bool:
    """Whether a row has so many more than k groups that their maxima rule most of it out."""
    return width >= 3 * GROUP * k


def _contenders(tile: Tensor, k: int, floor: Tensor) -> Ranking:
    """The few entries of each row that reach its `floor` and may be among its best k, in order, padded with -inf."""
    if spare := -tile.shape[1] % GROUP:
        tile = functional.pad(tile, (0, spare), value=-torch.inf)
    groups = tile.unflatten(1, (-1, GROUP))
    # Reducing a mirrored tile in its own memory order is many times faster.
    peaks = groups.amax(2) if tile.stride(1) == 1 else groups.permute(1, 2, 0).amax(1).T.contiguous()
    # If k groups reach a value, so do k entries. topk only finds that value, as it breaks ties in no fixed way.
    sample = peaks if _prunable(tile.shape[1], k) else tile
    if sample.shape[1] >= k:
        floor = floor.maximum(sample.topk(k, sorted=False).values.amin(1, keepdim=True))
    tied = peaks == floor
    row, group = ((peaks > floor) | (tied & (tied.cumsum(1) <= k))).nonzero(as_tuple=True)
    which, lane = (groups[row, group] >= floor[row]).nonzero(as_tuple=True)
    row, column = row[which], group[which] * GROUP + lane

    counts = torch.bincount(row, minlength=len(tile))
    slot = torch.arange(len(row), device=row.device) - (counts.cumsum(0) - counts)[row]
    values = tile.new_full((len(tile), int(counts.max())), -torch.inf)
    columns = torch.zeros_like(values, dtype=torch.long)
    values[row, slot], columns[row, slot] = tile[row, column], column
    return values, columns


def _best(similarities: Tensor, indices: Tensor, k: int) -> Ranking:
    order = similarities.argsort(dim=1, descending=True, stable=True)[:, :k]
    return similarities.gather(1, order), indices.gather(1, order)
