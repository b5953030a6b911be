"""Recall@K, R-precision and MAP@R. A query's partners are the R gallery images of its class."""

from collections.abc import Sequence
from numbers import Integral

import pandas as pd
import torch

from dparl_kit.errors import UserError
from dparl_kit.metrics.inputs import Embeddings, Labels, class_numbers, partner_counts, unit_rows
from dparl_kit.metrics.neighbours import ranked

KS = (1, 2, 4, 8, 10)


def retrieval_metrics(
    queries: Embeddings,
    labels: Labels,
    gallery: Embeddings | None = None,
    gallery_labels: Labels | None = None,
    *,
    ks: Sequence[int] = KS,
) -> dict[str, float]:
    """Retrieval scores in percent, by cosine similarity. Without a gallery, each query is ranked against the others.

    The keys are `recall_at_<k>` for each of `ks`, `r_precision`, `map_at_r`, `queries` (how many were scored) and
    `skipped_queries` (how many had no partner).
    """
    return summarise(query_scores(queries, labels, gallery, gallery_labels, ks=ks))


def query_scores(
    queries: Embeddings,
    labels: Labels,
    gallery: Embeddings | None = None,
    gallery_labels: Labels | None = None,
    *,
    ks: Sequence[int] = KS,
    part: tuple[int, int] = (0, 1),
) -> pd.DataFrame:
    """A row for each query, indexed by its position. `part=(i, n)` scores only the i-th of n shares of them.

    The columns are `partners` (R), `nearest` (a gallery position), `nearest_similarity`, `first_hit` (the rank of the
    first partner, from 1; NaN beyond both R and `ks`), and in percent `recall_at_<k>`, `r_precision` and
    `average_precision`, which are NaN for a query with no partner.
    """
    if not isinstance(ks, Sequence) or not ks or not all(isinstance(k, Integral) and k >= 1 for k in ks):
        raise UserError(f"`ks` must list whole numbers of 1 or more, such as (1, 10, 100), not {ks!r}.")
    share, shares = part
    if not 0 <= share < shares:
        raise UserError(f"`part` must be (i, n) with 0 <= i < n, not {part!r}.")
    queries, gallery = unit_rows(queries, gallery)
    classes, gallery_classes = class_numbers(queries, labels, gallery, gallery_labels)
    partners = partner_counts(classes, gallery_classes, among_themselves=gallery is None)
    if not partners.any():
        cause = "every class has one image" if gallery is None else "none of their labels is among the gallery's"
        raise UserError(f"None of the {len(queries):,} queries has a partner to retrieve: {cause}.")

    rows = range(len(queries) * share // shares, len(queries) * (share + 1) // shares)
    closest = torch.zeros_like(classes)
    similarity, first_hit, hit_count, precision_sum = queries.new_zeros(4, len(queries))
    for chunk, (similarities, indices) in ranked(queries, gallery, max(*ks, int(partners.max())), rows):
        ranks = torch.arange(1, indices.shape[1] + 1, device=indices.device)
        hits = gallery_classes[indices] == classes[chunk, None]
        hits_within_r = hits & (ranks <= partners[chunk, None])
        closest[chunk], similarity[chunk] = indices[:, 0], similarities[:, 0]
        first_hit[chunk] = torch.where(hits, ranks, torch.inf).amin(1)
        hit_count[chunk] = hits_within_r.sum(1)
        precision_sum[chunk] = (hits_within_r * hits.cumsum(1) / ranks).sum(1)

    table = pd.DataFrame(
        {
            "partners": partners.cpu().numpy(),
            "nearest": closest.cpu().numpy(),
            "nearest_similarity": similarity.clamp(-1, 1).cpu().numpy(),
            "first_hit": first_hit.cpu().double().numpy(),
        }
    )
    r = table["partners"].where(table["partners"] > 0)
    table["first_hit"] = table["first_hit"].where(table["first_hit"] <= r.clip(lower=max(ks)))
    for k in ks:
        table[f"recall_at_{k}"] = (100.0 * (table["first_hit"] <= k)).where(r.notna())
    table["r_precision"] = 100 * hit_count.cpu().double().numpy() / r
    table["average_precision"] = 100 * precision_sum.cpu().double().numpy() / r
    return table.iloc[rows.start : rows.stop].rename_axis("query")


def summarise(scores: pd.DataFrame) -> dict[str, float]:
    """The means of `query_scores`, or of its parts joined by `pd.concat`, over the queries that have a partner."""
    scored = scores[scores["partners"] > 0].sort_index()
    if scored.empty:
        raise UserError(f"None of these {len(scores):,} queries has a partner to retrieve.")
    means = scored.filter(regex="^recall_at_|_precision$").mean().rename({"average_precision": "map_at_r"})
    return {**means.to_dict(), "queries": len(scored), "skipped_queries": len(scores) - len(scored)}
