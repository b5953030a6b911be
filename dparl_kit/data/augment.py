"""Crops and flips for a whole batch at once, on the device, with a crop of its own for each image.

A box is (left, top, width, height) in fractions of the picture. A negative width mirrors it.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

TRIES = 10
NARROWEST, WIDEST = 3 / 4, 4 / 3


def random_boxes(aspects: np.ndarray, min_crop: float, draws: np.ndarray) -> np.ndarray:
    """Random resized crops with flips, distributed as torchvision's.

    `aspects` holds each picture's width over its height, and `draws` is uniform noise of shape (images, 2 × TRIES + 3).
    """
    area = min_crop + (1 - min_crop) * draws[:, :TRIES]
    shape = NARROWEST * (WIDEST / NARROWEST) ** draws[:, TRIES : 2 * TRIES] / aspects[:, None]
    sizes = np.stack([np.sqrt(area * shape), np.sqrt(area / shape)], axis=2)
    fits = sizes.max(axis=2) <= 1
    size = sizes[np.arange(len(sizes)), fits.argmax(axis=1)]
    boxes = np.hstack([(1 - size) * draws[:, -3:-1], size])
    boxes = np.where(fits.any(axis=1)[:, None], boxes, centre_boxes(aspects, 1.0, aspects.clip(NARROWEST, WIDEST)))
    flip = draws[:, -1] < 0.5
    boxes[flip, 0] += boxes[flip, 2]
    boxes[flip, 2] *= -1
    return boxes


def centre_boxes(aspects: np.ndarray, crop: float, shape: np.ndarray | float = 1.0) -> np.ndarray:
    """The central `crop` of the largest box of that shape."""
    size = crop * np.stack([shape / aspects, aspects / shape], axis=1).clip(max=1)
    return np.hstack([(1 - size) / 2, size])


def cut(pixels: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Resample each image's box to (3, size, size)."""
    steps = (torch.arange(size, device=pixels.device) + 0.5) / size
    x, y = (2 * (boxes[:, :2, None] + boxes[:, 2:, None] * steps) - 1).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=3)
    return F.grid_sample(as_floats(pixels), grid, padding_mode="border", align_corners=False)


def as_floats(pixels: Tensor) -> Tensor:
    """Bytes of shape (images, height, width, 3) to what the model takes: (images, 3, height, width), from 0 to 1."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)
