"""What a release has stored must open in every later one. Never regenerate a fixture: add one for each new format.

Each holds generated images, a tiny backbone's random weights, a two-stage DPaRL run with whitening, and a gallery.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import write_classes

import dparl_kit as dk
from dparl_kit.results.fingerprint import FIRST_DEFAULTS
from dparl_kit.training import plan


@pytest.fixture(params=sorted(path.name for path in (Path(__file__).parents[1] / "fixtures").glob("format_*")))
def shop(request, tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures" / request.param, tmp_path / "shop")


@pytest.fixture
def run(shop):
    return dk.Run(next((shop / "trained").iterdir()))


def test_a_stored_gallery_finds_its_model_which_still_embeds_as_it_did(shop):
    gallery = dk.Gallery.load(shop / "shop.gallery", device="cpu")
    assert len(gallery) == 12
    np.testing.assert_allclose(gallery.model.embed(gallery.images.path), gallery.vectors, atol=1e-4)
    assert gallery.search(gallery.images.path, k=1).path.tolist() == gallery.images.path.tolist()


def test_a_stored_run_is_whole(shop, run):
    assert run.metrics.stage.tolist() == [0, 1, 2]
    assert (len(run.split.train), len(run.split.test)) == (8, 4)
    assert run.summary["last_map_at_r"] == run.metrics.map_at_r.iloc[-1]
    assert dk.load(run, 1, weights=shop / "random_weights.safetensors").stage == 1


def test_a_stored_run_is_reused_and_learns_on(shop, run, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "__version__", "a later release")
    weights = shop / "random_weights.safetensors"
    config = run.config.replace(data=shop / "photos", weights=weights, out=shop / "trained")
    assert dk.train(config, progress=False).path == run.path
    later = dk.learn(run, write_classes(tmp_path / "new", [20, 21]), weights=weights, progress=False)
    assert later.finished_stages == 3
    assert later.summary["last_map_at_r"] is not None  # the run has followed its held-out images


def test_the_defaults_that_fingerprints_leave_out_have_not_changed(run):
    """Fingerprints name only departures from defaults, so a new default would pass an old run off as another."""
    departures = {name for name, value in vars(run.config).items() if value != FIRST_DEFAULTS.get(name, value)}
    sizes = {"image_size", "rank", "prompt_blocks", "adapter_width", "memory_size", "epochs", "batch_size"}
    places = {"data", "out", "weights", "backbone", "device", "precision"}
    assert departures == sizes | places | {"holdout", "stages", "whiten"}


@pytest.mark.parametrize("setting", ["gain", "scale", "margin"])
def test_a_run_with_an_earlier_default_does_not_pass_for_one_with_todays(shop, run, setting, monkeypatch):
    monkeypatch.setattr(plan, "__version__", "a later release")
    config = run.config.replace(data=shop / "photos", weights=shop / "random_weights.safetensors", out=shop / "trained")
    assert dk.find_run(config).path == run.path
    assert dk.find_run(config.replace(**{setting: getattr(dk.Config(), setting)})) is None


def test_a_run_with_a_setting_from_a_later_release_is_refused_by_name(run):
    record = run.path / "run.json"
    record.write_text(record.read_text().replace('"config": {', '"config": {"novelty": 1,'))
    with pytest.raises(dk.UserError, match=r"novelty.*Upgrade"):
        dk.load(run.path)
