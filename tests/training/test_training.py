"""The stage loop on awkward data, on failing hardware, and in the paper's other protocols."""

import math
import random
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY, write_classes
from outcomes import assert_same_result, learned, train, write_manifest
from torch.nn import functional as F

import dparl_kit as dk
from dparl_kit.model.losses import PrototypeLoss
from dparl_kit.model.network import Network
from dparl_kit.training.guards import SPREAD_SAMPLE


def test_the_summary_follows_from_the_metrics(tiny):
    run = train(tiny, lr=0.03)
    metrics, summary = run.metrics, run.summary
    assert metrics[["stage", "classes", "images"]].to_numpy().tolist() == [[n, 2 * n, 12 * (n > 0)] for n in range(4)]
    for score in ("recall_at_1", "map_at_r"):
        zero_shot, *stages = metrics[score]
        assert [summary[f"{which}_{score}"] for which in ("zero_shot", "last")] == [zero_shot, stages[-1]]
        assert summary[f"mean_{score}"] == pytest.approx(np.mean(stages))
    _, first, second, third = metrics.recall_at_1
    assert summary["forgetting"] == pytest.approx((max(0, first - second) + max(0, max(first, second) - third)) / 2)
    assert summary["seconds"] > 0


@pytest.mark.slow
def test_stage_zero_is_the_backbone_alone(tiny):
    run, zero_shot = train(tiny, whiten=True), train(tiny, method="zero_shot")
    assert set(zero_shot.metrics.map_at_r) == {run.summary["zero_shot_map_at_r"]}
    images = run.split.test.path
    assert np.array_equal(dk.load(run, 0).embed(images), dk.load(zero_shot).embed(images))


@pytest.mark.slow
def test_embeddings_are_float32_unit_rows_in_the_order_given(tiny, photos):
    model, images = dk.load(train(tiny, stages=1), device="cpu"), sorted(photos.glob("*/*.png"))  # over one batch
    embeddings = model.embed(images)
    assert (embeddings.shape, embeddings.dtype) == ((72, 64), np.float32)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(model.embed([images[70], images[3]]), embeddings[[70, 3]], atol=1e-5)
    assert model.embed([]).shape == (0, 64)


def test_a_run_names_its_device_and_disk_before_it_trains(tiny):
    reports = []
    run = dk.train(tiny, progress=reports.append)
    assert "on cpu in float32" in reports[0].message
    on_disk = sum(run.checkpoint(stage).stat().st_size for stage in run.saved_stages)
    assert float(reports[0].message.split("Disk needed: ")[1].split()[0]) == pytest.approx(on_disk / 2**20, abs=0.06)
    assert reports[-1].done == reports[-1].total > 0


def test_each_stage_has_a_new_adam_with_cosine_decay_and_a_slow_backbone(tiny, monkeypatch):
    def step(optimiser):
        rates.append([group["lr"] for group in optimiser.param_groups])
        if not optimiser.state:
            fresh.append(len(rates))
        adam_step(optimiser)

    rates, fresh, adam_step = [], [], torch.optim.AdamW.step
    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    train(tiny, method="finetune", epochs=2)
    decay = [(1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)] * 3
    np.testing.assert_allclose(rates, np.outer(decay, [0.001, 5e-5]))
    assert fresh == [1, 5, 9]


@pytest.mark.slow
def test_uneven_stages_with_awkward_labels_reach_their_own_prototypes(tiny, photos, tmp_path):
    labels = ["900", "7", "007", "NA", "=1+1", "é b", "12"]
    for number, label in enumerate(labels):
        shutil.copytree(photos / f"class{number:03}", tmp_path / "labels" / label)
    run = train(tiny, data=tmp_path / "labels", holdout=0, prototypes="means", lr=1e-6, min_crop=1)
    assert [len(stage) for stage in run.record["classes"]] == [3, 2, 2]
    model = dk.load(run, device="cpu")
    means = [model.embed(sorted((tmp_path / "labels" / label).iterdir())).mean(axis=0) for label in labels]
    nearest = model.network.loss.cosines(torch.tensor(np.array(means))).argmax(dim=1)
    assert nearest.tolist() == [model.network.classes[label] for label in labels]
    assert sorted(nearest) == list(range(7))
    assert run.summary["last_recall_at_1"] is None  # nothing was held out


def test_one_stage_smaller_than_a_batch_trains_and_has_no_forgetting(tiny):
    run = train(tiny, stages=1, batch_size=128)
    assert run.summary["forgetting"] is None
    assert run.summary["last_map_at_r"] != run.summary["zero_shot_map_at_r"]


def test_joint_is_dparl_in_one_stage(tiny):
    assert_same_result(train(tiny, method="joint"), train(tiny, stages=1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": 7}, "stages=7 .* classes, 6"),
        ({"stages": 6}, "first stage has 1 class"),
        ({"data": "nowhere"}, "nowhere does not exist"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"weights": "nothing.safetensors"}, "no weights file"),
        ({"prompts": "dinamic"}, "Did you mean 'dynamic'"),
        ({"prompt_blocks": 7}, "prompt_blocks is 7, but the backbone has 6"),
        ({"method": "dualprompt", "prompt_blocks": 2}, "at least 3"),
        ({"loss": "arcfase"}, "Did you mean 'arcface'"),
        ({"dimension": 65}, "dimension is 65, but the backbone gives only 64"),
        ({"stages": 4, "absent_weight": 0}, "Stage 3 has one class, and absent_weight=0"),
        ({"rank": 10**7}, "rank must be .* at most"),
        ({"lora_rank": 10**6}, "lora_rank must be .* at most"),
        ({"prompt_length": 10**6}, "prompt_length must be .* at most"),
    ],
)
def test_a_mistake_is_refused_before_any_training(tiny, settings, message):
    with pytest.raises(dk.UserError, match=message):
        train(tiny, **settings)
    assert dk.runs(tiny.out).empty


def test_unreadable_training_and_test_images_are_all_named_before_training(tiny, tmp_path):
    photos = write_classes(tmp_path / "photos", range(4))
    (photos / "class000" / "1.png").write_bytes((photos / "class000" / "1.png").read_bytes()[:200])
    (photos / "class003" / "2.png").write_bytes(b"")
    with pytest.raises(dk.UserError, match=r"(?s)class000.1\.png.*class003.2\.png"):
        train(tiny, data=write_manifest(tmp_path / "list.csv", photos, [[0, 1]], [2, 3]), stages=1)
    assert dk.runs(tiny.out).empty


def test_a_loss_that_turns_non_finite_stops_the_run_at_the_last_good_checkpoint(tiny, monkeypatch):
    factors, loss = iter([1, 1, 1, math.nan]), PrototypeLoss.forward
    monkeypatch.setattr(PrototypeLoss, "forward", lambda *arguments: loss(*arguments) * next(factors))
    with pytest.raises(dk.UserError, match="nan at step 2 of stage 2"):
        train(tiny)
    run = dk.find_run(tiny)
    assert (run.saved_stages, run.finished_stages) == ([1], 1)
    assert all(tensor.isfinite().all() for tensor in learned(run, 1).values())


@pytest.mark.slow
def test_an_embedding_that_is_nan_is_an_error_and_never_a_score(tiny, photos, monkeypatch):
    model = dk.load(train(tiny, stages=1))
    monkeypatch.setattr(Network, "finish", lambda _, features: features * math.nan)
    with pytest.raises(dk.UserError, match="not finite"):
        model.embed(photos / "class000" / "0.png")
    with pytest.raises(dk.UserError, match="not finite"):
        train(tiny)
    assert dk.find_run(tiny).metrics.empty


def test_few_shot_trains_on_that_many_images_and_tests_on_all(tiny):
    run = train(tiny, shots=2)
    assert run.metrics.images.tolist() == [0, 4, 4, 4]
    assert set(run.metrics.queries) == {36}


def test_queries_are_ranked_against_the_gallery_alone(tiny, photos, tmp_path):
    table = pd.read_csv(write_manifest(tmp_path / "list.csv", photos, [[0, 1]], range(6, 12)))
    table.loc[table.split == "test", "split"] = ["query", "gallery", "gallery"] * 12
    table.to_csv(tmp_path / "list.csv", index=False)
    run = train(tiny, data=tmp_path / "list.csv", stages=None)
    model, queries, gallery = dk.load(run, device="cpu"), table[table.split == "query"], table[table.split == "gallery"]
    expected = dk.retrieval_metrics(model.embed(queries.path), queries.label, model.embed(gallery.path), gallery.label)
    assert run.metrics.iloc[-1][list(expected)].to_dict() == pytest.approx(expected)


@pytest.mark.slow
def test_the_closed_world_scores_the_nearest_prototype_among_the_classes_seen_so_far(tiny):
    run = train(tiny, protocol="closed", prototypes="means")
    expected = []
    for stage in (1, 2, 3):
        model = dk.load(run, stage, device="cpu")
        names = np.array(list(model.network.classes))
        seen = run.split.test[run.split.test.label.isin(names)]
        prototypes = F.normalize(learned(run, stage)["loss.prototypes"]).numpy()
        assert len(names) == seen.label.nunique() == 4 * stage
        expected.append(100 * np.mean(names[(model.embed(seen.path) @ prototypes.T).argmax(axis=1)] == seen.label))
    assert run.metrics.top_1[1:].tolist() == pytest.approx(expected)
    assert (run.summary["mean_top_1"], run.summary["last_top_1"]) == pytest.approx((np.mean(expected), expected[-1]))


@pytest.mark.parametrize(("method", "passes"), [("coda", 1), ("dparl", 3)])
@pytest.mark.slow
def test_a_query_that_cannot_change_is_computed_once_per_test_image(tiny, monkeypatch, method, passes):
    def counted(network, pixels, *rest):
        images.append(0 if torch.is_grad_enabled() else len(pixels))
        return query(network, pixels, *rest)

    images, query = [], Network.query
    monkeypatch.setattr(Network, "query", counted)
    train(tiny, method=method)
    assert sum(images) - 3 * SPREAD_SAMPLE == passes * 36


@pytest.mark.slow
def test_a_hundred_stages_finish_and_checkpoints_grow_only_by_the_prototypes(tmp_path):
    photos = write_classes(tmp_path / "photos", range(103), images=2)
    manifest = write_manifest(tmp_path / "list.csv", photos, [[0, 1], *([n] for n in range(2, 101))], [101, 102])
    run = train(dk.Config(**TINY, data=manifest, out=tmp_path))
    assert run.metrics.stage.tolist() == list(range(101))
    sizes = [sum(tensor.numel() for tensor in learned(run, stage).values()) for stage in range(5, 101)]
    assert set(np.diff(sizes)) == {64}


def test_each_step_reaches_the_callback_and_the_file_with_its_own_loss(tiny):
    def watch(report):
        if report.step:
            steps.append([report.step, report.stage, report.epoch, report.loss, report.lr])
            assert report.network.stage == report.stage
            assert report.network.loss.prototypes.grad.any()
        else:
            assert report.loss is None

    steps, computed = [], []

    def note(module, _, losses):
        if isinstance(module, PrototypeLoss):
            computed.append(losses.mean().item())

    with torch.nn.modules.module.register_module_forward_hook(note):
        run = dk.train(tiny.replace(epochs=2), progress=watch)
    assert [row[:3] for row in steps] == [[n + 1, n // 4 + 1, n // 2 % 2 + 1] for n in range(12)]
    assert [row[3] for row in steps] == pytest.approx(computed)
    np.testing.assert_allclose(run.steps[["step", "stage", "epoch", "loss", "lr"]], steps)
    assert run.metrics.loss[3] == pytest.approx(np.mean(computed[-2:]))


def test_the_rate_rises_through_the_warm_up_and_then_decays(tiny):
    rates = train(tiny, stages=1, batch_size=4, warmup=1 / 3).steps.lr
    expected = [0.25, 0.5, 0.75] + [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]
    np.testing.assert_allclose(rates, 0.001 * np.array(expected))


def test_weight_decay_shrinks_a_weight_by_the_rate_times_itself(tiny):
    plain, decayed = (learned(train(tiny, stages=1, batch_size=64, weight_decay=decay)) for decay in (0, 50))
    name = "prompts.norm.weight"  # it starts at the gain, 0.1, and the stage is one step
    torch.testing.assert_close(plain[name] - decayed[name], torch.full((64,), 0.001 * 50 * 0.1))


def test_ks_names_the_recalls_in_the_table(tiny):
    recalls = train(tiny, stages=1, ks="5,20").metrics.filter(like="recall_at")
    assert list(recalls) == ["recall_at_1", "recall_at_5", "recall_at_20"]


@pytest.mark.parametrize("method", ["lora", "whitened"])
def test_dimension_shortens_the_embeddings_that_are_scored_and_loaded(tiny, method):
    run = train(tiny, method=method, dimension=5)
    model, test = dk.load(run, device="cpu"), run.split.test
    embeddings = model.embed(test.path)
    assert (embeddings.shape, model.dimension, dk.load(run, 0).dimension) == ((36, 5), 5, 64)
    assert dk.retrieval_metrics(embeddings, test.label)["map_at_r"] == pytest.approx(run.summary["last_map_at_r"])


def test_training_leaves_the_callers_random_generators_as_they_were(tiny):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    train(tiny, stages=1)  # whatever is imported on first use may draw
    before = states()
    train(tiny, stages=2)
    assert states() == before
