"""Pictures on the device: one step's batch, the order of the batches, and reading ahead."""

import copy
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dparl_kit.config import Config
from dparl_kit.rng import generator


class Examples(NamedTuple):
    """Whole training pictures, each squashed to a square."""

    pictures: Tensor  # bytes, (images, side, side, 3)
    aspects: np.ndarray  # each one's true width over its height
    labels: Tensor  # class numbers

    def take(self, rows: np.ndarray) -> "Examples":
        index = to_device(rows, self.pictures.device)
        return Examples(self.pictures[index], self.aspects[rows], self.labels[index])

    def join(self, other: "Examples") -> "Examples":
        pictures = torch.cat([self.pictures, other.pictures])
        return Examples(pictures, np.append(self.aspects, other.aspects), torch.cat([self.labels, other.labels]))


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's images, before augmentation. Every process has the whole batch, and trains on its share of it."""

    examples: Examples
    config: Config
    epoch: int  # from 1
    rng: np.random.Generator  # depends only on the seed, the stage and the step
    views: int = 1  # how often each image is in `examples`

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def pictures(self) -> Tensor:
        return self.examples.pictures

    @property
    def aspects(self) -> np.ndarray:
        return self.examples.aspects

    @property
    def labels(self) -> Tensor:
        return self.examples.labels

    @property
    def patch_share(self) -> float:
        """The share of its patches that a ViT reads. The last epoch has them all, as a search will."""
        return self.config.patch_share if self.epoch < self.config.epochs else 1.0

    @contextmanager
    def drawing(self, rows: slice = slice(None)) -> Iterator[None]:
        """Around the network's pass over these rows, so that `dk.Dropout` draws by position in the whole batch."""
        token = _drawing.set((copy.deepcopy(self.rng), len(self), rows))
        try:
            yield
        finally:
            _drawing.reset(token)


_drawing: ContextVar[tuple[np.random.Generator, int, slice] | None] = ContextVar("drawing", default=None)


def uniform_by_image(x: Tensor) -> Tensor:
    """Uniform draws of the shape of `x`, whose first dimension is the images."""
    if (drawing := _drawing.get()) is None:
        return torch.rand_like(x)
    rng, images, rows = drawing
    return to_device(rng.random((images, *x.shape[1:]), np.float32)[rows], x.device)


def epoch_rows(labels: np.ndarray, batch_size: int, config: Config, stage: int, epoch: int) -> list[np.ndarray]:
    """The rows of each of an epoch's batches: every image once or, with `per_class`, as many drawn class by class."""
    rng = generator("order", config.seed, stage, epoch - 1)
    if config.per_class is None:
        order = rng.permutation(len(labels))
        return np.split(order, range(batch_size, len(order), batch_size))

    by_label = np.argsort(labels, kind="stable")
    members = np.split(by_label, np.flatnonzero(np.diff(labels[by_label])) + 1)
    classes = min(batch_size // config.per_class, len(members))
    batches = []
    for _ in range(batches_in_epoch(len(labels), len(members), batch_size, config)):
        chosen = rng.choice(len(members), classes, replace=False)
        # `resize` repeats the images of a class that has too few.
        batches.append(np.concatenate([np.resize(rng.permutation(members[one]), config.per_class) for one in chosen]))
    return batches


def batches_in_epoch(images: int, classes: int, batch_size: int, config: Config) -> int:
    if config.per_class is not None:
        batch_size = min(batch_size // config.per_class, classes) * config.per_class
    return math.ceil(images / batch_size)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without making the GPU wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def as_floats(pictures: Tensor) -> Tensor:
    """Bytes of shape (images, height, width, 3) to what the model takes: (images, 3, height, width), from 0 to 1."""
    return pictures.permute(0, 3, 1, 2).float().div_(255)


def prefetched[T](items: Iterable[T]) -> Iterator[T]:
    """Make the next item in a thread while the caller works on this one.

    The items should be NumPy's: on Apple's GPUs, torch aborts if two threads use the device.
    """
    iterator = iter(items)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, iterator, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, iterator, None)
            yield item
