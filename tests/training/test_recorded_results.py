"""Every method still gives the weights and scores that version 0.2.0 gave. Never record them again with a later one."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY
from outcomes import learned, train
from PIL import Image

import dparl_kit as dk

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDED = json.loads((FIXTURES / "results_of_0.2.0.json").read_text())
WEIGHTS = FIXTURES / "format_1" / "random_weights.safetensors"  # timm's own random ones change with its version


@pytest.fixture(scope="module")
def bitmaps(photos, tmp_path_factory):
    """Images train in the order of their files' hashes, and a PNG file's bytes change with Pillow's version."""
    folder = tmp_path_factory.mktemp("bitmaps")
    for photo in photos.glob("*/*.png"):
        (folder / photo.parent.name).mkdir(exist_ok=True)
        Image.open(photo).save(folder / photo.parent.name / f"{photo.stem}.bmp")
    return folder


def run_of(system, photos, out):
    settings = TINY | {"epochs": 2, "lr": 0.003, "queue_size": 2, "stages": 3}
    settings |= {"gain": 0.1, "scale": 32, "margin": 0.3} | RECORDED[system]["settings"]  # that version's defaults
    files = {"weights": WEIGHTS, "generator_weights": [WEIGHTS] * len(settings.get("generators", []))}
    return train(dk.Config(**settings | files, data=photos, out=out))


def outline(tensors, part):
    """The length of one part's weights, end to end, and their product with a fixed vector."""
    weights = torch.cat([tensors[name].double().flatten() for name in sorted(tensors) if name.startswith(f"{part}.")])
    return [weights.norm(), weights @ torch.arange(len(weights)).double().cos()]


@pytest.mark.parametrize("system", RECORDED)
def test_it_trains_as_it_did(system, bitmaps, tmp_path):
    recorded, run = RECORDED[system], run_of(system, bitmaps, tmp_path)
    # Between processors, rounding moves CODA-Prompt's figures by up to 0.005. A rate that is 1% off moves them by 0.05.
    tolerance = 0.01 if system.startswith("coda") else 0.002
    for part, expected in recorded["weights"].items():
        np.testing.assert_allclose(outline(learned(run), part), expected, atol=tolerance, err_msg=part)
    np.testing.assert_allclose(run.metrics.loss[1:], np.array(recorded["loss"], float), atol=1e-3)
    score = "top_1" if "top_1" in recorded else "map_at_r"
    np.testing.assert_allclose(run.metrics[score][1:], recorded[score], atol=0.3)  # a near tie may swap
