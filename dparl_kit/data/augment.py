"""Augmentation: from a batch's whole pictures to the pixels that train. The paper's crops run on the device at once.

A box is (left, top, width, height) in fractions of the picture. A negative width mirrors it.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dparl_kit.config import Config
from dparl_kit.data.batches import Batch, Examples, as_floats, to_device
from dparl_kit.registry import Registry

AUGMENTS = Registry[Callable[[Batch], Tensor]]("augment")
register_augment = AUGMENTS.register

TRIES = 10
NARROWEST, WIDEST = 3 / 4, 4 / 3
GREY_SHARE = 0.3
JITTER = 0.3


@AUGMENTS.provide("crop_and_flip", reads=["min_crop", "flip", "recolour"])
def crop_and_flip(batch: Batch) -> Tensor:
    """A random resized crop of each picture, half of them mirrored: (images, 3, size, size), from 0 to 1."""
    config = batch.config
    boxes = random_boxes(batch.aspects, config.min_crop, config.flip, batch.rng)
    pixels = crop(batch.pictures, boxes, config.image_size)
    return recolour(pixels, batch.rng) if config.recolour else pixels


def recolour(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Each image with its channels shuffled, or in grey, and with another contrast and brightness."""
    images = len(pixels)
    mixes = np.eye(3)[rng.random((images, 3)).argsort(axis=1)]
    mixes[rng.random(images) < GREY_SHARE] = 1 / 3
    factors = rng.uniform(1 - JITTER, 1 + JITTER, (2, images, 1, 1, 1))
    contrast, brightness = to_device(factors.astype(np.float32), pixels.device)
    pixels = torch.einsum("noc,nchw->nohw", to_device(mixes.astype(np.float32), pixels.device), pixels)
    mean = pixels.mean(dim=(1, 2, 3), keepdim=True)
    return (brightness * (mean + contrast * (pixels - mean))).clamp(0, 1)


def centre_crop(examples: Examples, config: Config) -> Tensor:
    """The pictures framed as scoring frames them."""
    return crop(examples.pictures, centre_boxes(examples.aspects, config.test_crop), config.image_size)


def random_boxes(aspects: np.ndarray, min_crop: float, flip: bool, rng: np.random.Generator) -> np.ndarray:
    """Boxes distributed as torchvision's. `aspects` holds each picture's width over its height."""
    draws = rng.random((len(aspects), 2 * TRIES + 3))
    area_draws, shape_draws, place_draws, flip_draws = np.split(draws, [TRIES, 2 * TRIES, 2 * TRIES + 2], axis=1)

    # Each picture takes the first of its tries that fits inside it, or else its centre.
    area = min_crop + (1 - min_crop) * area_draws
    shape = NARROWEST * (WIDEST / NARROWEST) ** shape_draws / aspects[:, None]
    sizes = np.stack([np.sqrt(area * shape), np.sqrt(area / shape)], axis=2)
    fits = sizes.max(axis=2) <= 1
    size = sizes[np.arange(len(sizes)), fits.argmax(axis=1)]
    boxes = np.hstack([(1 - size) * place_draws, size])
    boxes = np.where(fits.any(axis=1)[:, None], boxes, centre_boxes(aspects, 1.0, aspects.clip(NARROWEST, WIDEST)))
    if flip:
        mirrored = flip_draws[:, 0] < 0.5
        boxes[mirrored, 0] += boxes[mirrored, 2]
        boxes[mirrored, 2] *= -1
    return boxes


def centre_boxes(aspects: np.ndarray, share: float, shape: np.ndarray | float = 1.0) -> np.ndarray:
    """The central `share` of the largest box of that shape."""
    size = share * np.stack([shape / aspects, aspects / shape], axis=1).clip(max=1)
    return np.hstack([(1 - size) / 2, size])


def crop(pictures: Tensor, boxes: np.ndarray, size: int) -> Tensor:
    """Resample each picture's box to (3, size, size)."""
    corners, sides = to_device(boxes.astype(np.float32), pictures.device)[:, :, None].split(2, dim=1)
    steps = (torch.arange(size, device=pictures.device) + 0.5) / size
    x, y = (2 * (corners + sides * steps) - 1).unbind(1)  # `grid_sample` counts from -1 to 1
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=3)
    return F.grid_sample(as_floats(pictures), grid, padding_mode="border", align_corners=False)
