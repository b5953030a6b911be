"""Telling each image from the others in its batch, as in SimCLR (Chen et al., ICML 2020).

A stage's few classes can be told apart by a few features. Its images cannot, so this keeps the backbone learning.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional as F

from dparl_kit import rng
from dparl_kit.data.batches import Batch
from dparl_kit.model.losses import small_mlp
from dparl_kit.model.network import Network
from dparl_kit.training.retention.hooks import Retention

WIDTH = 128
TEMPERATURE = 0.2


class Contrast(Retention):
    """Each image comes twice, and is augmented twice. A small MLP must pair the two views up."""

    def on_batch(self, batch: Batch) -> Batch:
        return dataclasses.replace(batch, examples=batch.examples.join(batch.examples), views=2)

    def penalty(self, network: Network, pixels: Tensor, embeddings: Tensor, labels: Tensor) -> Tensor:
        first, second = F.normalize(network.get_submodule("contrast")(embeddings), dim=1).chunk(2)
        logits = first @ second.T / TEMPERATURE
        twins = torch.arange(len(logits), device=logits.device)
        return self.config.contrast * (F.cross_entropy(logits, twins) + F.cross_entropy(logits.T, twins)) / 2


@contextmanager
def contrasting(network: Network) -> Iterator[list[Retention]]:
    """Around a stage's steps: the hook, if `contrast` asks for it, and meanwhile its MLP is part of the network."""
    config = network.config
    if not config.contrast:
        yield []
        return
    with rng.seeded("contrast", config.seed, network.stage):
        network.add_module("contrast", small_mlp(network.width, WIDTH).to(network.device))
    yield [Contrast(config)]
    delattr(network, "contrast")
