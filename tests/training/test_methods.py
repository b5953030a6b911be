"""What must hold for every system. A new entry in `METHODS` is covered on arrival."""

import itertools
from types import SimpleNamespace

import numpy as np
import own_choices
import pytest
import torch
from conftest import TINY
from outcomes import assert_same_result, interrupt, learned, train, write_manifest
from PIL import Image

import dparl_kit as dk
from dparl_kit.data.cache import CachedImages
from dparl_kit.model.network import Network
from dparl_kit.training import resuming

TWO_GENERATORS = ["test_vit.r160_in1k", "test_vit3.r160_in1k"]  # of widths 64 and 96
SYSTEMS = {name: {"method": name} | ({"generators": TWO_GENERATORS} if "++" in name else {}) for name in dk.METHODS}
for prompts, tuning in itertools.product(["none", "coda", "dynamic"], ["frozen", "full", "adapter", "lora"]):  # Table 4
    SYSTEMS.setdefault(dk.Config(prompts=prompts, tuning=tuning).name, {"prompts": prompts, "tuning": tuning})
SYSTEMS["before"] = {"prefix_position": "before"}
SYSTEMS["dparl+distill"] = {"retention": "distill", "precision": "bfloat16"}
SYSTEMS["recommended"] = dk.PRESETS["recommended"] | {"backbone": TINY["backbone"], "rank": TINY["rank"]}
SYSTEMS["resnet"] = {"method": "lora", "backbone": "test_resnet.r160_in1k"}
SYSTEMS["shorter"] = {"method": "lora", "dimension": 8, "warmup": 0.2, "weight_decay": 0.01, "flip": False}
SYSTEMS |= own_choices.SYSTEMS
QUICK = ("dparl", "recommended")

STAGES, HELD_OUT = [[0, 1], [2, 3], [4, 5]], range(6, 10)


@pytest.fixture(scope="module")
def manifests(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manifests")
    return SimpleNamespace(
        whole=write_manifest(folder / "whole.csv", photos, STAGES, HELD_OUT),
        early=write_manifest(folder / "early.csv", photos, STAGES[:2], HELD_OUT),
        last=write_manifest(folder / "last.csv", photos, STAGES[2:]),
    )


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in SYSTEMS]
)
def system(request, manifests, tmp_path_factory, registered):
    """An unbroken run, the network that it trained, and the training images that each stage read."""
    small = {"epochs": 1, "image_size": 32, "lr": 0.003, "queue_size": 2, "components": 4}
    config = dk.Config(**TINY | SYSTEMS[request.param] | small, data=manifests.whole, out=tmp_path_factory.mktemp("a"))
    networks, reads, read = [], set(), CachedImages.__getitem__

    def kept_network(*arguments):
        networks.append(Network(*arguments))
        return networks[-1]

    def noted_read(records, rows):
        if records.view.startswith("training"):
            reads.update((records.paths[row], learning[0]) for row in rows)
        return read(records, rows)

    def watch(report):
        if report.task.startswith("stage"):
            learning[0] = int(report.task.removeprefix("stage ").partition("/")[0])

    learning = [0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resuming, "Network", kept_network)
        patch.setattr(CachedImages, "__getitem__", noted_read)
        run = dk.train(config, watch)
    model = dk.load(run, device="cpu", precision=config.precision)
    return SimpleNamespace(config=config, run=run, network=networks[0], reads=reads, model=model)


@pytest.fixture(scope="module")
def swatches(tmp_path_factory):
    """A problem that a random backbone can learn: two classes differ a little in red, and images much in the rest."""
    folder = tmp_path_factory.mktemp("swatches")
    for red, green, blue in itertools.product([108, 148], [48, 128, 208], [48, 128, 208]):
        (folder / f"red{red}").mkdir(exist_ok=True)
        Image.new("RGB", (32, 32), (red, green, blue)).save(folder / f"red{red}" / f"{green}-{blue}.png")
    return folder


@pytest.mark.slow
def test_it_learns(system, swatches):
    """Retrieval improves, which training the prototypes alone cannot bring about."""
    schedule = {"epochs": 12, "batch_size": 18, "lr": 0.02, "backbone_lr": 0.001, "prototypes": "means"}
    # A random backbone's keys and values are small, and twelve steps need a firm loss.
    schedule |= {"gain": 0.1, "scale": 32, "margin": 0.3}
    if system.config.lora_layers == "all":
        schedule["lr"] = 0.003  # so many adapters would overshoot
    run = train(system.config, data=swatches, holdout=0, stages=1, **schedule)
    images = run.split.train
    before, after = (dk.retrieval_metrics(dk.load(run, n).embed(images.path), images.label) for n in (0, 1))
    gain = after["map_at_r"] - before["map_at_r"]
    assert gain == 0 if system.config.method == "zero_shot" else gain > 1


def test_frozen_weights_stay_bit_identical_and_the_others_move(system):
    start = Network(system.network.config).place(system.network.device, system.network.dtype)
    for labels in system.run.record["classes"]:
        start.start_stage(labels)
    for name, weight in system.network.named_parameters():
        if weight.requires_grad and "resnet" in system.config.backbone and "downsample" not in name:
            continue  # with random weights, its residual branches are switched off
        assert torch.equal(weight, start.get_parameter(name)) != weight.requires_grad, name


def test_earlier_tokens_experts_and_components_stay_bit_identical(system):
    checkpoints = [learned(system.run, stage) for stage in system.run.saved_stages]
    stacks = [name.removesuffix("frozen") for name in checkpoints[0] if name.endswith(".frozen")]
    assert bool(stacks) == (system.config.choices.prompts in ("dynamic", "dual", "coda"))
    for stack, (before, after) in itertools.product(stacks, itertools.pairwise(checkpoints)):
        rows = torch.cat([before[stack + "frozen"], before[stack + "newest"]])
        assert torch.equal(after[stack + "frozen"], rows[-1:] if "queues" in stack else rows)


def test_a_checkpoint_holds_only_what_was_learned(system):
    saved = learned(system.run)
    counted = sum(
        tensor.numel()
        for name, tensor in saved.items()
        if not name.startswith(("loss", "retention", "whiten", "projection"))
    )
    assert counted == system.run.summary["parameters"] == dk.parameter_count(system.config, system.run.stages)
    has_pixels = any(tensor.dtype == torch.uint8 for tensor in saved.values())
    assert has_pixels == (system.config.choices.retention == "replay")


def test_a_stage_reads_all_of_its_own_images_and_no_others(system):
    images = system.run.split.train
    own = set(zip(images.path, images.stage, strict=True))
    assert system.reads <= own if system.config.per_class else system.reads == own


def test_an_embedding_does_not_depend_on_its_batch(system):
    model, images = dk.load(system.run, device="cpu", precision="float32"), system.run.split.test.path[::4].tolist()
    together = model.embed(images)
    np.testing.assert_allclose(np.vstack([model.embed(image) for image in images]), together, atol=1e-5)
    np.testing.assert_allclose(model.embed(images[::-1])[::-1], together, atol=1e-5)


def test_a_saved_model_reloads_to_the_same_embeddings_and_scores(system):
    pixels, test = torch.rand(4, 3, 32, 32), system.run.split.test
    with torch.no_grad():
        assert torch.equal(system.model.network.embed(pixels), system.network.embed(pixels))
    scores = dk.retrieval_metrics(system.model.embed(test.path), test.label)
    assert scores["map_at_r"] == pytest.approx(system.run.summary["last_map_at_r"])


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(system, tmp_path):
    config, last = system.config.replace(out=tmp_path), system.run.stages
    assert interrupt(config, last).finished_stages == last - 1
    assert_same_result(train(config), system.run)


@pytest.mark.slow
def test_a_stage_added_later_equals_one_that_was_planned(system, manifests, tmp_path):
    early = train(system.config, data=manifests.early, out=tmp_path)
    later = dk.learn(early, manifests.last, progress=False, device="cpu")
    if system.config.method == "joint":  # it had planned a single stage
        assert (later.finished_stages, later.metrics.classes.tolist()) == (2, [0, 4, 6])
    else:
        assert_same_result(later, system.run)
