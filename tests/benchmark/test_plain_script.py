"""The script must do the whole job, or the comparison means nothing."""

import itertools
import sys

import numpy as np
import pytest
import torch
from conftest import TINY

import dparl_kit as dk
from dparl_kit.benchmark import plain_script, samples

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.fixture
def paths(tmp_path):
    return samples.write_photos(tmp_path, 8, (96, 72)).path.tolist()


@pytest.mark.parametrize("bare", [False, True])
def test_training_changes_lora_and_nothing_else(paths, monkeypatch, bare):
    if bare:
        monkeypatch.setitem(sys.modules, "pytorch_metric_learning", None)
    script = plain_script.Script(TINY["backbone"], 32, CPU, bfloat16=False)
    steps = script.train(paths, torch.arange(8) % 2, batch_size=4, lora_rank=2, lora_layers="all")
    next(steps)
    before = {name: weight.clone() for name, weight in script.model.named_parameters()}
    assert list(itertools.islice(steps, 3)) == [4, 4, 4]
    changed = {name for name, weight in script.model.named_parameters() if not weight.equal(before[name])}
    assert changed == {name for name in before if "lora_" in name}
    assert len(changed) == 2 * 4 * len(script.model.blocks)


def test_bfloat16_gives_close_but_other_embeddings(paths):
    def embed(bfloat16):
        torch.manual_seed(0)
        return plain_script.Script(TINY["backbone"], 32, CPU, bfloat16).embed(paths)

    exact, rounded = embed(False), embed(True)
    assert not np.array_equal(exact, rounded)
    assert (exact * rounded).sum(axis=1) == pytest.approx(np.ones(8), abs=0.01)


def test_it_scores_as_the_kit_does():
    embeddings, labels = samples.embeddings(1200, 100, CPU)
    assert labels.bincount().max() == 100
    ours, theirs = dk.retrieval_metrics(embeddings, labels), plain_script.score(embeddings, labels)
    assert 0 < ours["map_at_r"] < 100
    assert 100 * theirs["precision_at_1"] == pytest.approx(ours["recall_at_1"])
    assert 100 * theirs["mean_average_precision_at_r"] == pytest.approx(ours["map_at_r"])
