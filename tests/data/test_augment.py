"""Crops against torchvision's."""

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as TF

import dparl_kit as dk
from dparl_kit.data.augment import centre_boxes, crop, random_boxes, recolour
from dparl_kit.data.batches import as_floats


def boxes_for(aspect, min_crop, flip=True, count=2000):
    return random_boxes(np.full(count, aspect), min_crop, flip, np.random.default_rng(0))


@pytest.mark.parametrize(("width", "height", "min_crop"), [(3000, 3000, 0.08), (4000, 3000, 0.5), (1500, 4000, 0.3)])
def test_crops_are_distributed_as_torchvisions(width, height, min_crop):
    torch.manual_seed(0)
    picture = torch.empty(3, height, width, device="meta")
    drawn = np.array([RandomResizedCrop.get_params(picture, (min_crop, 1), (3 / 4, 4 / 3)) for _ in range(2000)])
    theirs = drawn[:, [1, 0, 3, 2]] / [width, height, width, height]
    ours = boxes_for(width / height, min_crop)
    ours[:, 0], ours[:, 2] = ours[:, 0] + ours[:, 2].clip(max=0), abs(ours[:, 2])
    for mine, other in zip(ours.round(2).T, theirs.round(2).T, strict=True):
        assert ks_2samp(mine, other, method="asymp").pvalue > 0.001


@pytest.mark.parametrize("aspect", [0.05, 1.0, 1.5, 20.0])
def test_crops_stay_inside_the_picture_and_half_are_mirrored(aspect):
    boxes = boxes_for(aspect, 0.08)
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    assert corners.min() > -1e-9 and corners.max() < 1 + 1e-9
    assert (boxes[:, 2] < 0).mean() == pytest.approx(0.5, abs=0.04)


def test_each_image_is_cut_by_its_own_box():
    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([[4, 8, 16, 16], [20, 8, -16, 16], [0, 0, 32, 32]]) / 32
    images = as_floats(pixels)
    expected = [images[0, :, 8:24, 4:20], images[1, :, 8:24, 4:20].flip(2), TF.resize(images[2], 16, antialias=False)]
    torch.testing.assert_close(crop(pixels, boxes.numpy(), 16), torch.stack(expected))


def test_a_centre_box_is_a_square_of_the_true_picture():
    assert centre_boxes(np.array([2.0, 0.5]), 0.5).tolist() == [[0.375, 0.25, 0.25, 0.5], [0.25, 0.375, 0.5, 0.25]]


def test_without_flips_the_crops_are_the_same_but_none_is_mirrored():
    flipped, plain = boxes_for(1.0, 0.08), boxes_for(1.0, 0.08, flip=False)
    assert (plain[:, 2] > 0).all()
    assert np.array_equal(plain[:, 2:], abs(flipped[:, 2:]))


def test_recolouring_keeps_each_pattern_and_gives_every_order_of_the_channels():
    pattern = torch.rand(8, 8, generator=torch.Generator().manual_seed(0))
    picture = 0.3 + 0.1 * pattern + torch.tensor([0.0, 0.1, 0.2])[:, None, None]
    pixels = recolour(picture.expand(1000, -1, -1, -1), np.random.default_rng(0))

    assert np.corrcoef(pattern.flatten(), pixels.flatten(0, 1).flatten(1))[0].min() > 0.999
    means = pixels.mean(dim=(2, 3))
    is_grey = means.std(dim=1) < 1e-6
    assert is_grey.float().mean().item() == pytest.approx(0.3, abs=0.05)
    assert len(means[~is_grey].argsort(dim=1).unique(dim=0)) == 6
    brightness = (means.mean(dim=1) / picture.mean()).tolist()
    assert (min(brightness), max(brightness)) == pytest.approx((0.7, 1.3), abs=0.01)


def test_recolouring_stays_between_black_and_white():
    pixels = recolour(torch.eye(4).expand(50, 3, -1, -1), np.random.default_rng(0))
    assert (pixels.min(), pixels.max()) == (0, 1)


def test_the_setting_recolours_the_same_crops(tiny):
    plain, recoloured = (next(dk.stages(tiny.replace(recolour=on))[0].batches()) for on in (False, True))
    assert dk.crop_and_flip(recoloured).equal(recolour(dk.crop_and_flip(plain), plain.rng))
