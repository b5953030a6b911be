"""What keeps look-alike classes and many small stages from wearing the backbone down."""

import itertools
import math
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY
from outcomes import assert_same_result, assert_same_within_rounding, interrupt, learned, train, write_manifest
from PIL import Image
from torch.nn import functional as F

import dparl_kit as dk
from dparl_kit.model.prompts import PROMPTS
from dparl_kit.training import loop

LEAVES = Path(__file__).parents[3] / "shared/photos/leaves.tar.gz"


def test_a_class_that_comes_back_is_not_absent(tiny, photos, tmp_path):
    manifest = write_manifest(tmp_path / "again.csv", photos, [[0, 1], [1, 2]], [6, 7])
    run = train(tiny, data=manifest, stages=None, absent_weight=0)
    before, after = (learned(run, number)["loss.prototypes"] for number in (1, 2))
    assert [torch.equal(before[row], after[row]) for row in (0, 1)] == [True, False]


@pytest.mark.slow
def test_under_replay_no_class_is_absent(tiny):
    weighed, plain = (learned(train(tiny, retention="replay", absent_weight=weight)) for weight in (0, 1))
    torch.testing.assert_close(weighed, plain, rtol=0, atol=0)


def test_a_projector_changes_what_is_learned_and_is_not_saved(tiny):
    plain, projected = (learned(train(tiny, method="lora", projector=projector)) for projector in (False, True))
    assert projected.keys() == plain.keys()
    assert not any(torch.equal(projected[name], plain[name]) for name in plain if "lora_B" in name)


@pytest.mark.parametrize("retention", ["none", "replay", "distill"])
@pytest.mark.slow
def test_with_a_projector_a_resumed_run_and_split_batches_give_the_same_run(tiny, tmp_path, retention):
    config = tiny.replace(method="lora", projector=True, retention=retention)
    whole = train(config, out=tmp_path / "whole")
    interrupt(config, 2)
    assert_same_result(train(config), whole)
    assert_same_within_rounding(train(config, accumulate=3, out=tmp_path / "parts"), whole)


@pytest.mark.parametrize(
    ("blend", "kept"),
    [("auto", [1, math.sqrt(1 / 5), math.sqrt(3 / 7)]), (0.4, [1, 0.5, 0.4]), (1, [1, 1, 1])],
)
@pytest.mark.slow
def test_a_stage_keeps_its_share_of_the_change_and_all_of_what_it_adds(
    tiny, photos, tmp_path, monkeypatch, blend, kept
):
    class Growing(dk.StaticPrompts):
        def start_stage(self, stage):
            self.register_parameter(f"added_{stage}", torch.nn.Parameter(torch.zeros(1)))

    def add_one(network, *_):
        for weight in network.parameters():
            if weight.requires_grad:
                weight.data += 0.01

    monkeypatch.setitem(PROMPTS.choices, "growing", Growing)
    monkeypatch.setattr(loop, "train_stage", add_one)
    manifest = write_manifest(tmp_path / "uneven.csv", photos, [[0, 1, 2, 3], [4], [4, 5, 6]], [8, 9])
    run = train(tiny, data=manifest, stages=None, prompts="growing", blend=blend)
    name = next(name for name in learned(run) if "lora_B" in name)  # starts at zero
    moved = torch.tensor([0.0] + [learned(run, number)[name].mean() for number in (1, 2, 3)]).diff()
    assert (100 * moved).tolist() == pytest.approx(kept, abs=1e-5)
    assert learned(run)["prompts.added_3"].item() == pytest.approx(0.01)


@pytest.mark.slow
@pytest.mark.skipif(not LEAVES.exists(), reason="needs the Leaves photos: generated images do not show the collapse")
def test_two_look_alike_classes_a_stage_end_well_above_the_backbone(tmp_path):
    with tarfile.open(LEAVES) as archive:
        archive.extractall(tmp_path, filter="data")
    manifest = tmp_path / "leaves/manifest.csv"
    pd.read_csv(manifest).query("split == 'train'").groupby("label").head(20).to_csv(manifest, index=False)
    small = {name: dk.PRESETS["demo"][name] for name in ("backbone", "image_size", "test_crop")}
    config = dk.Config.from_preset("recommended", **small, data=manifest, validation=0.16, stages=37, keep="last")
    summary = train(config, out=tmp_path / "runs").summary
    assert summary["last_recall_at_1"] > summary["zero_shot_recall_at_1"] + 5
    assert summary["last_map_at_r"] > summary["zero_shot_map_at_r"] + 10


@pytest.fixture(scope="module")
def look_alikes(tmp_path_factory):
    """Twelve classes that differ far less than the images of each do."""
    folder = tmp_path_factory.mktemp("look_alikes")
    shared = np.random.default_rng(99).normal(128, 40, (2, 2, 3))
    for number, index in itertools.product(range(12), range(12)):
        pattern = np.random.default_rng(number).normal(0, 3, (2, 2, 3))
        pixels = shared + pattern + np.random.default_rng([number, index]).normal(0, 15, (2, 2, 3))
        (folder / f"class{number}").mkdir(exist_ok=True)
        picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize((32, 32), Image.Resampling.NEAREST)
        picture.save(folder / f"class{number}" / f"{index}.png")
    return folder


def on_look_alikes(preset, folder, out):
    tiny = {name: TINY[name] for name in ("backbone", "pretrained", "image_size", "precision", "device")}
    return dk.Config.from_preset(
        preset, **tiny, data=folder, out=out, method="lora", holdout=0, stages=1, epochs=10, lr=0.003
    )


@pytest.mark.parametrize(("preset", "contrast"), [("recommended", 1), ("recommended", 0), ("demo", 0)])
@pytest.mark.slow
def test_look_alike_classes_do_not_collapse(preset, contrast, look_alikes, tmp_path):
    run = train(on_look_alikes(preset, look_alikes, tmp_path), contrast=contrast)
    pixels, _ = next(dk.stages(run.config)[0].centred(144))
    before, after = (F.normalize(dk.load(run, stage).network(pixels)).var(dim=0).sum() for stage in (0, 1))
    assert after > before


def test_with_arcface_they_do_and_that_stops_the_run_before_it_is_saved(look_alikes, tmp_path):
    config = on_look_alikes("recommended", look_alikes, tmp_path).replace(loss="arcface", margin=0.2, contrast=0)
    with pytest.raises(dk.UserError, match=r"Stage 1 collapsed.*loss=cosface"):
        train(config)
    with pytest.raises(dk.UserError, match="no finished stage"):
        dk.load(dk.find_run(config))


def test_a_later_stage_that_collapses_gives_no_model(look_alikes, tmp_path):
    run = train(on_look_alikes("demo", look_alikes, tmp_path), epochs=1)
    with pytest.raises(dk.UserError, match="Stage 2 collapsed"):
        dk.learn(run, look_alikes, loss="arcface", epochs=10, progress=False)
    assert {dk.load(path).stage for path in dk.runs(tmp_path).path} == {1}
