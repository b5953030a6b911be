"""The ArcFace loss, with a prototype for every class seen so far."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ArcFace(nn.Module):
    def __init__(self, width: int, scale: float, margin: float) -> None:
        super().__init__()
        self.scale, self.margin = scale, margin
        self.prototypes = nn.Parameter(torch.empty(0, width))

    def grow(self, count: int) -> None:
        new = 0.01 * torch.randn(count, self.prototypes.shape[1])
        self.prototypes = nn.Parameter(torch.cat([self.prototypes.detach(), new.to(self.prototypes)]))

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
        logits = self.scale * cosines.scatter(1, labels[:, None], target)
        return F.cross_entropy(logits, labels, reduction="none")
