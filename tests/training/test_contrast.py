"""Telling each image from the others in its batch."""

import pytest
import torch
from outcomes import assert_same_result, assert_same_within_rounding, interrupt, learned, train
from pytorch_metric_learning.losses import NTXentLoss, SelfSupervisedLoss
from torch.nn import functional as F

import dparl_kit as dk
from dparl_kit.training.retention import contrasting
from dparl_kit.training.retention.contrast import TEMPERATURE


@pytest.mark.parametrize("images", [1, 2, 7])
def test_the_penalty_is_infonce_in_both_directions(tiny, images):
    network = dk.Network(tiny.replace(contrast=0.5))
    embeddings = torch.randn(2 * images, network.width, generator=torch.Generator().manual_seed(images))
    one_way = SelfSupervisedLoss(NTXentLoss(TEMPERATURE), symmetric=False)
    with contrasting(network) as (hook,):
        first, second = network.contrast(embeddings).chunk(2)
        penalty = hook.penalty(network, None, embeddings, None)
    torch.testing.assert_close(penalty, 0.5 * (one_way(first, second) + one_way(second, first)) / 2)


def test_each_image_has_two_views_and_other_hooks_meet_neither_the_twin_nor_the_mlp(tiny, own_registries):
    seen = {"batches": [], "steps": [], "weights": []}

    @dk.register_retention("watching")
    class Watching(dk.Retention):
        def on_batch(self, batch):
            seen["batches"].append(batch.labels)
            return batch

        def penalty(self, network, pixels, embeddings, labels):
            seen["steps"].append((pixels, labels))
            return 0.0

        def after_stage(self, network, stage):
            seen["weights"].extend(network.state_dict())

    train(tiny, method="lora", contrast=1, retention="watching", stages=1)
    assert seen["steps"]
    for once, (pixels, labels) in zip(seen["batches"], seen["steps"], strict=True):
        assert labels.equal(once.repeat(2))
        assert F.l1_loss(*pixels.chunk(2)) > 0
    assert not any("contrast" in name for name in seen["weights"])


def test_its_weight_changes_what_is_learned_and_nothing_more_is_saved(tiny):
    plain, weak, strong = (learned(train(tiny, method="lora", contrast=weight, stages=1)) for weight in (0, 0.1, 1))
    assert strong.keys() == plain.keys()
    assert not any(torch.equal(weak[name], strong[name]) for name in plain if "lora_B" in name)


def test_the_mlp_trains_and_progress_counts_an_image_once(tiny):
    weights, images = [], []

    def watch(report):
        if report.images is not None:
            weights.append(report.network.contrast[0].weight.detach().clone())
            images.append(report.images)

    run = dk.train(tiny.replace(method="lora", contrast=1, stages=1), watch)
    assert sum(images) == len(run.split.train)
    assert not weights[0].equal(weights[-1])


@pytest.mark.parametrize("retention", ["none", "replay"])
@pytest.mark.slow
def test_a_resumed_run_and_split_batches_give_the_same_run(tiny, tmp_path, retention):
    config = tiny.replace(method="lora", contrast=1, recolour=True, retention=retention)
    whole = train(config, out=tmp_path / "whole")
    interrupt(config, 2)
    assert_same_result(train(config), whole)
    assert_same_within_rounding(train(config, accumulate=3, out=tmp_path / "parts"), whole)
