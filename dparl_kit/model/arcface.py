"""The ArcFace loss, with a prototype for every class seen so far."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ArcFace(nn.Module):
    weights: Tensor  # how much each class counts as a rival in the softmax

    def __init__(self, width: int, scale: float, margin: float) -> None:
        super().__init__()
        self.scale, self.margin = scale, margin
        self.prototypes = nn.Parameter(torch.empty(0, width))
        self.register_buffer("weights", torch.empty(0), persistent=False)

    def grow(self, count: int) -> None:
        new = 0.01 * torch.randn(count, self.prototypes.shape[1])
        self.prototypes = nn.Parameter(torch.cat([self.prototypes.detach(), new.to(self.prototypes)]))
        self.weights = self.prototypes.new_ones(len(self.prototypes))

    def weigh_absent(self, labels: Tensor, weight: float) -> None:
        """Let the classes that are not among `labels` count for `weight`.

        No image pulls back for them, so the cheapest way to beat them is to move every embedding away at once. Over
        many small stages, that drift wears the backbone down.
        """
        self.weights = torch.full_like(self.weights, weight).index_fill(0, labels, 1)

    def cosines(self, features: Tensor) -> Tensor:
        return F.normalize(features.float(), dim=1) @ F.normalize(self.prototypes, dim=1).T

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Each image's loss, in float32."""
        cosines = self.cosines(features)
        cos = cosines.gather(1, labels[:, None])
        sin = (1 - cos.square()).clamp(min=1e-12).sqrt()  # the clamp keeps the gradient finite at ±1
        widened = cos * math.cos(self.margin) - sin * math.sin(self.margin)
        # Past π − m, cos(θ + m) would rise again.
        target = torch.where(cos >= -math.cos(self.margin), widened, cos - self.margin * math.sin(self.margin))
        logits = self.scale * cosines.scatter(1, labels[:, None], target) + self.weights.log()
        return F.cross_entropy(logits, labels, reduction="none")
