"""The similarity below which a photo is taken to show nothing in the catalogue."""

import os

import numpy as np
import pandas as pd
import torch

from dparl_kit.errors import UserError
from dparl_kit.loop.embedder import Model
from dparl_kit.loop.held_out import held_out_sample

QUERIES, PER_CLASS, RIVALS = 512, 8, 8192  # these bound the work, whatever the gallery's size


def suggest_threshold(
    model: Model, vectors: np.ndarray, labels: pd.Series, test: str | os.PathLike[str] | None = None
) -> tuple[float, str]:
    """A threshold for a gallery of these vectors and labels, and a sentence on how well it does.

    Each held-out image is a query twice: as a stocked product, with its best match in its own class, and as a
    stranger, with its best match in any other class.
    """
    sample = held_out_sample(model.run, test, QUERIES, PER_CLASS)
    # A stranger's best match rises with the catalogue, so the gallery joins in. But only a label that the run knows is
    # sure to be another product: an image without one may be the query itself.
    known = set(sample.label).union(model.run.record["held_out"], *model.run.record["classes"])
    rivals = np.random.default_rng(0).permutation(np.flatnonzero(labels.isin(known)))[:RIVALS]
    classes = torch.tensor(pd.factorize(pd.concat([sample.label, labels.iloc[rivals]]))[0])
    own, others = classes.split([len(sample), len(rivals)])

    queries = torch.from_numpy(model.embed(sample.path))
    among = (queries @ queries.T).fill_diagonal_(-1)
    stocked = among.masked_fill(own[:, None] != own, -1).amax(1)
    strangers = among.masked_fill(own[:, None] == own, -1).amax(1)
    if len(rivals):
        against = queries @ torch.from_numpy(vectors[rivals]).T
        strangers = strangers.maximum(against.masked_fill_(own[:, None] == others, -1).amax(1))

    threshold = best_cut(stocked.numpy(), strangers.numpy())
    passed, stopped = (stocked >= threshold).double().mean(), (strangers < threshold).double().mean()
    if passed + stopped <= 1:
        raise UserError("On the held-out classes, no threshold tells stocked products from others better than chance.")
    return threshold, (
        f"On the {len(sample):,} images of {sample.label.nunique():,} held-out classes that chose it, a threshold of "
        f"{threshold:.3f} passes {passed:.0%} of the photos of a stocked product and stops {stopped:.0%} of the others."
    )


def best_cut(high: np.ndarray, low: np.ndarray) -> float:
    """The value that leaves the largest share of `high` above it plus share of `low` below; of equals, the middle."""
    values = np.unique(np.concatenate([high, low]).astype(np.float64))
    cuts = (values[1:] + values[:-1]) / 2 if len(values) > 1 else values
    right = (high >= cuts[:, None]).sum(1) * len(low) + (low < cuts[:, None]).sum(1) * len(high)
    best = cuts[right == right.max()]
    return float(best[len(best) // 2])
