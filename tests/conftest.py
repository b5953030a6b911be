"""A tiny problem and a tiny backbone, so that a whole run takes about a second and downloads nothing."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image

import dparl_kit as dk

pytest.register_assert_rewrite("outcomes", "shop")
torch.set_num_threads(1)  # as in the processes that tests start: the number of threads changes the rounding

TINY = {
    "backbone": "test_vit.r160_in1k",
    "pretrained": False,
    "image_size": 32,
    "rank": 8,
    "lora_rank": 2,
    "prompt_blocks": 3,
    "adapter_width": 8,
    "memory_size": 10,
    "epochs": 1,
    "batch_size": 8,
    "prototypes": "random",
    "precision": "float32",
    "device": "cpu",
}


def write_classes(folder, classes, images=6, seed=0):
    """Class folders of noisy pictures. A class is a coarse pattern, which its number alone decides."""
    for number in classes:
        pattern = np.random.default_rng(number).uniform(64, 192, (2, 2, 3)).repeat(20, 0).repeat(24, 1)
        (folder / f"class{number:03}").mkdir(parents=True, exist_ok=True)
        for index in range(images):
            rng = np.random.default_rng([seed, number, index])
            pixels = pattern + rng.normal(0, 25, (1, 1, 3)) + rng.normal(0, 20, pattern.shape)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"class{number:03}" / f"{index}.png")
    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DPARL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Twelve classes of six images. Tests must leave them as they are."""
    return write_classes(tmp_path_factory.mktemp("photos"), range(12))


@pytest.fixture
def tiny(photos, tmp_path):
    """Three stages of two classes, and six classes held out."""
    return dk.Config.from_preset("demo", **TINY, data=photos, stages=3, out=tmp_path / "runs")


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty image cache, for a test that counts, damages or clears what is in it."""
    monkeypatch.setenv("DPARL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def registered():
    """The choices of `own_choices.py`."""
    import own_choices

    own_choices.register_all()


@pytest.fixture
def own_registries(monkeypatch):
    """Whatever a test registers is forgotten after it."""
    from dparl_kit.training.guards import chosen

    for registry in chosen(dk.Config()):
        monkeypatch.setattr(registry, "choices", dict(registry.choices))


@pytest.fixture
def in_a_notebook(monkeypatch, tmp_path, own_registries):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell puts its own there
