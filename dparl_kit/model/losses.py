"""What a loss is, and the two that are built in. Both keep a prototype for every class seen so far."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dparl_kit.config import Config
from dparl_kit.model.whitening import class_means
from dparl_kit.registry import Registry


class Loss(nn.Module):
    """A subclass needs only `forward`. Its parameters train, and they and its buffers are saved."""

    # True says that an image's loss does not depend on the rest of its batch, which spares a second pass where a batch
    # is split. It is not inherited.
    per_image = False

    def __init__(self, config: Config, width: int) -> None:
        super().__init__()
        self.config = config
        self.width = width  # of the embeddings

    def grow(self, classes: int) -> None:
        """Make room for this many classes in all. Loading a run calls this for each stage again."""

    def before_stage(self, labels: Tensor, present: Tensor, embed: Callable[[], Tensor]) -> None:
        """Look at a stage: its images' labels, the classes that its batches may hold, and on request its embeddings."""

    def after_stage(self) -> None:
        """Drop what served this stage alone, before the stage is saved."""

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """One number, or one for each image. The embeddings are float32, and not yet of unit length."""
        raise NotImplementedError


LOSSES = Registry[type[Loss]]("loss", Loss)
register_loss = LOSSES.register
PROTOTYPE_SETTINGS = ("scale", "margin", "prototypes", "absent_weight", "projector")
PROJECTOR_WIDTH = 768  # 3,072 scored lower on validation classes, behind a narrow backbone and a wide one alike


def small_mlp(width: int, output_width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(width, PROJECTOR_WIDTH),
        nn.BatchNorm1d(PROJECTOR_WIDTH, track_running_stats=False),
        nn.ReLU(),
        nn.Linear(PROJECTOR_WIDTH, output_width),
    )


class Projector(nn.Module):
    """A new MLP for each stage, with prototypes of its own. What a backbone learns through it suits unseen classes."""

    def __init__(self, embeddings: Tensor, labels: Tensor, classes: int) -> None:
        super().__init__()
        width = embeddings.shape[1]
        self.mlp = small_mlp(width, width)
        self.prototypes = nn.Parameter(0.01 * torch.randn(classes, width))
        self.to(embeddings.device)
        with torch.no_grad():
            self.prototypes[labels.unique()] = _mean_directions(self.mlp(embeddings), labels)

    def forward(self, embeddings: Tensor) -> Tensor:
        """The cosines to its prototypes: (images, width) to (images, classes)."""
        return _cosines(self.mlp(embeddings), self.prototypes)


class PrototypeLoss(Loss):
    """A softmax over the cosines to the prototypes. A subclass says how much harder the image's own class is made."""

    rival_weights: Tensor  # how much each class counts in the softmax

    def __init__(self, config: Config, width: int) -> None:
        super().__init__(config, width)
        self.prototypes = nn.Parameter(torch.empty(0, width))
        self.register_buffer("rival_weights", torch.empty(0), persistent=False)
        self.old_classes = 0
        self.projector: Projector | None = None

    def grow(self, classes: int) -> None:
        self.old_classes = len(self.prototypes)
        new = 0.01 * torch.randn(classes - self.old_classes, self.width)
        self.prototypes = nn.Parameter(torch.cat([self.prototypes.detach(), new.to(self.prototypes)]))
        self.rival_weights = self.prototypes.new_ones(classes)

    @torch.no_grad()
    def before_stage(self, labels: Tensor, present: Tensor, embed: Callable[[], Tensor]) -> None:
        if self.config.prototypes == "means":
            is_new = labels.unique() >= self.old_classes
            self.prototypes[self.old_classes :] = _mean_directions(embed(), labels)[is_new]
        # No image pulls back for an absent class, so the cheapest way to beat it is to move every embedding away at
        # once. Over many small stages, that drift wears the backbone down.
        self.rival_weights.fill_(self.config.absent_weight).index_fill_(0, present, 1)
        if self.config.projector and len(present) > 1 and len(labels) > 1:
            self.projector = Projector(embed(), labels, len(self.prototypes))

    def after_stage(self) -> None:
        self.projector = None

    def cosines(self, embeddings: Tensor) -> Tensor:
        """(images, width) to (images, classes)."""
        return _cosines(embeddings, self.prototypes)

    def with_margin(self, cos: Tensor) -> Tensor:
        """What stands in the softmax for the cosine to the image's own prototype."""
        return cos

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        losses = self._cross_entropy(self.cosines(embeddings), labels)
        if self.projector is None or len(labels) == 1:  # BatchNorm needs two images
            return losses
        return losses + self._cross_entropy(self.projector(embeddings), labels)

    def _cross_entropy(self, cosines: Tensor, labels: Tensor) -> Tensor:
        own = labels[:, None]
        cosines = cosines.scatter(1, own, self.with_margin(cosines.gather(1, own)))
        return F.cross_entropy(self.config.scale * cosines + self.rival_weights.log(), labels, reduction="none")


@LOSSES.provide("arcface", reads=PROTOTYPE_SETTINGS)
class ArcFace(PrototypeLoss):
    """The paper's loss: cos(θ + m), with the margin m in radians."""

    per_image = True

    def with_margin(self, cos: Tensor) -> Tensor:
        margin = self.config.margin
        sin = (1 - cos.square()).clamp(min=1e-12).sqrt()  # the clamp keeps the gradient finite at ±1
        widened = cos * math.cos(margin) - sin * math.sin(margin)
        # Past π − m, cos(θ + m) would rise again.
        return torch.where(cos >= -math.cos(margin), widened, cos - margin * math.sin(margin))


@LOSSES.provide("cosface", reads=PROTOTYPE_SETTINGS)
class CosFace(PrototypeLoss):
    """cos θ − m. This margin costs the same everywhere, whereas ArcFace's costs least with all images at one point."""

    per_image = True

    def with_margin(self, cos: Tensor) -> Tensor:
        return cos - self.config.margin


def _cosines(vectors: Tensor, prototypes: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=1) @ F.normalize(prototypes, dim=1).T


def _mean_directions(vectors: Tensor, labels: Tensor) -> Tensor:
    """A unit vector for each label that occurs, in the labels' order."""
    means, _ = class_means(F.normalize(vectors, dim=1), labels)
    return F.normalize(means, dim=1)
