"""How far apart images of one class lie, against images of different classes."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from dparl_kit.errors import UserError
from dparl_kit.metrics.inputs import Embeddings, Labels, class_numbers, partner_counts, unit_rows
from dparl_kit.metrics.tiles import spans, tile_side, tiles


@dataclass(frozen=True, eq=False)
class PairHistograms:
    """Pairs counted by the Euclidean distance between their unit vectors. The means come from the pairs, not bins."""

    edges: np.ndarray  # bins + 1 of them, from 0 to 2
    same: np.ndarray
    different: np.ndarray
    same_mean: float
    different_mean: float

    @property
    def gap(self) -> float:
        """How much farther apart different classes lie, on average."""
        return self.different_mean - self.same_mean

    @property
    def overlap(self) -> float:
        """The area, in percent, that the two histograms share once each is scaled to 100. Lower is better."""
        return 100 * float(np.minimum(self.same / self.same.sum(), self.different / self.different.sum()).sum())


def pair_histograms(
    embeddings: Embeddings,
    labels: Labels,
    gallery: Embeddings | None = None,
    gallery_labels: Labels | None = None,
    bins: int = 100,
) -> PairHistograms:
    """Count each unordered pair of `embeddings` once or, given a gallery, each pair of a query and a gallery image."""
    if not isinstance(bins, Integral) or bins < 1:
        raise UserError(f"`bins` must be a whole number of 1 or more, not {bins!r}.")
    queries, gallery = unit_rows(embeddings, gallery)
    classes, gallery_classes = class_numbers(queries, labels, gallery, gallery_labels)
    among_themselves = gallery is None
    gallery = queries if gallery is None else gallery
    partners = partner_counts(classes, gallery_classes, among_themselves)
    if not partners.any():
        raise UserError("No pair of images shares a class, so there are no same-class distances to count.")
    if (partners == len(gallery) - among_themselves).all():
        raise UserError("All the images are of one class, so there are no different-class distances to count.")

    side = tile_side(queries.device)
    columns = spans(range(len(gallery)), side)
    every, same = _Tally(bins, queries.device), _Tally(bins, queries.device)
    for number, chunk in enumerate(spans(range(len(queries)), side)):
        for span, tile in tiles(queries[chunk], gallery, columns, skip=number if among_themselves else 0):
            distances = tile.mul_(-2).add_(2).clamp_(0, 4).sqrt_()
            matches = classes[chunk, None] == gallery_classes[span]
            if among_themselves and span == chunk:
                above_diagonal = torch.ones_like(matches).triu_(1)
                distances, matches = distances[above_diagonal], matches[above_diagonal]
            same.add(distances[matches])
            every.add(distances)

    different = every.counts - same.counts
    return PairHistograms(
        edges=np.linspace(0, 2, bins + 1),
        same=same.counts.cpu().numpy(),
        different=different.cpu().numpy(),
        same_mean=same.total / int(same.counts.sum()),
        different_mean=(every.total - same.total) / int(different.sum()),
    )


class _Tally:
    def __init__(self, bins: int, device: torch.device) -> None:
        self.counts = torch.zeros(bins, dtype=torch.long, device=device)
        self.total = 0.0

    def add(self, distances: Tensor) -> None:
        """Count the distances, and overwrite them on the way."""
        bins = len(self.counts)
        self.total += float(distances.sum())
        self.counts += distances.mul_(bins / 2).clamp_(max=bins - 1).int().flatten().bincount(minlength=bins)
