"""Scoring a network on the test set after each stage, with the work shared among the processes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from dparl_kit.data.batches import as_floats, prefetched, to_device
from dparl_kit.data.cache import CachedImages
from dparl_kit.data.table import query_and_gallery
from dparl_kit.errors import UserError
from dparl_kit.metrics.retrieval import query_scores, summarise
from dparl_kit.model.hardware import embedding_batch
from dparl_kit.model.losses import PrototypeLoss
from dparl_kit.model.network import Network
from dparl_kit.training.processes import ProcessGroup


class Scores(NamedTuple):
    means: dict[str, float]
    by_class: pd.DataFrame | None = None  # which later comparisons rest on


class Scorer:
    """It never repeats a pass whose result cannot change."""

    def __init__(self, test: pd.DataFrame, pixels: CachedImages, group: ProcessGroup, advance: Callable[[int], None]):
        self.test = test
        self.pixels = pixels
        self.group = group
        self.advance = advance
        self.fixed_queries: dict[int, Tensor] = {}  # by a batch's first row
        self.fixed_features: Tensor | None = None

    @torch.no_grad()
    def score(self, network: Network) -> Scores:
        closed = network.config.protocol == "closed"
        if self.test.empty or (closed and network.stage == 0):
            return Scores({})
        embeddings = network.finish(self._features(network))
        if not embeddings.isfinite().all():
            raise UserError(f"Some embeddings are not finite after stage {network.stage}, so they cannot be scored.")
        return Scores(self._top_1(network, embeddings)) if closed else self._retrieval(embeddings, network.config.ks)

    def _features(self, network: Network) -> Tensor:
        count = len(self.test)
        if self.fixed_features is not None:
            self.advance(count)
            return self.fixed_features
        size = embedding_batch(network.device, network.config)
        starts = range(self.group.rank * size, count, self.group.size * size)
        chunks = prefetched(self.pixels[np.arange(start, min(start + size, count))] for start in starts)
        features = torch.zeros(count, network.width, device=network.device)
        merged = network.merged()
        for start, chunk in zip(starts, chunks, strict=True):
            pixels = as_floats(to_device(chunk["pixels"], network.device))
            features[start : start + size] = merged(pixels, self._fixed_query(network, pixels, start))
            self.advance(len(pixels) * self.group.size)
        self.group.all_reduce(features)
        if not network.learns:
            self.fixed_features = features
        return features

    def _fixed_query(self, network: Network, pixels: Tensor, start: int) -> Tensor | None:
        """Without stage tokens, the frozen generator gives the same query at every stage."""
        if network.stage == 0 or not network.generators or network.prompts.stage_tokens() is not None:
            return None
        if start not in self.fixed_queries:
            self.fixed_queries[start] = network.query(pixels)
        return self.fixed_queries[start]

    def _retrieval(self, embeddings: Tensor, ks: tuple[int, ...]) -> Scores:
        labels = pd.factorize(self.test.label)[0]
        queries, gallery = query_and_gallery(self.test)
        ks = tuple(sorted({1, *ks}))  # the summary and forgetting rest on Recall@1
        part = (self.group.rank, self.group.size)
        if gallery is None:
            scores = query_scores(embeddings, labels, ks=ks, part=part)
        else:
            scores = query_scores(
                embeddings[queries], labels[queries], embeddings[gallery], labels[gallery], ks=ks, part=part
            )
        scores = pd.concat(self.group.gather(scores)).sort_index()
        scored = scores.assign(label=self.test.label.to_numpy()[queries]).query("partners > 0")
        by_class = scored.groupby("label", as_index=False).agg(
            queries=("partners", "size"),
            recall_at_1=("recall_at_1", "mean"),
            map_at_r=("average_precision_at_r", "mean"),
        )
        return Scores(summarise(scores), by_class)

    def _top_1(self, network: Network, embeddings: Tensor) -> dict[str, float]:
        """By nearest prototype, on the test images of the classes seen so far."""
        assert isinstance(network.loss, PrototypeLoss)
        prototypes = network.finish(F.normalize(network.loss.prototypes, dim=1))
        nearest = torch.cat([(chunk @ prototypes.T).argmax(dim=1) for chunk in embeddings.split(4096)]).cpu().numpy()
        truth = self.test.label.map(network.classes).dropna()
        return {"top_1": float(100 * (truth == nearest[truth.index]).mean()), "queries": len(truth)}
