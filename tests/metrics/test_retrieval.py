import json

import numpy as np
import pandas as pd
import pytest
from pytorch_metric_learning.evaluation import AccuracyCalculator
from rankings import (
    any_tile_size,  # noqa: F401 (a fixture)
    clustered,
    full_of_ties,
    on_circle,
    slow_metrics,
)

import dparl_kit as dk
from dparl_kit.metrics import neighbours, retrieval
from dparl_kit.metrics.retrieval import query_scores, retrieval_metrics, summarise


def test_a_case_worked_on_paper():
    # The rankings, with x for a partner: 0° ".xx.", 25° ".xx.", 45° "x.x."; 10° and 200° have no partner.
    points, labels = on_circle(0, 10, 25, 45, 200), list("abaac")
    table = query_scores(points, labels)
    assert table["partners"].tolist() == [2, 0, 2, 2, 0]
    assert table["nearest"].tolist() == [1, 0, 1, 2, 3]
    assert table["nearest_similarity"][0] == pytest.approx(np.cos(np.radians(10)))
    np.testing.assert_equal(table["first_hit"].to_numpy(), [2, np.nan, 2, 1, np.nan])
    np.testing.assert_equal(table["average_precision_at_r"].to_numpy(), [25, np.nan, 25, 50, np.nan])
    scores = dk.retrieval_metrics(points, labels, ks=(1, 2, 5000))
    expected = {"recall_at_1": 100 / 3, "recall_at_2": 100, "recall_at_5000": 100, "r_precision": 50}
    assert scores == pytest.approx(expected | {"map_at_r": 100 / 3, "queries": 3, "skipped_queries": 2})
    assert json.loads(json.dumps(scores)) == scores
    assert {type(value) for value in scores.values()} == {float, int}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.usefixtures("any_tile_size")
def test_scores_equal_a_slow_loop(seed):
    rng = np.random.default_rng(seed)
    count, size, classes = rng.integers(20, 260), rng.integers(20, 260), rng.choice([2, 15, 90])
    inputs = full_of_ties(count, seed), rng.integers(classes, size=count)
    if seed % 2:
        inputs += full_of_ties(size, seed + 9), rng.integers(classes, size=size)
    assert retrieval_metrics(*inputs) == pytest.approx(slow_metrics(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("with_gallery", [False, True])
def test_scores_equal_pytorch_metric_learning(with_gallery):
    names = {"precision_at_1": "recall_at_1", "r_precision": "r_precision", "mean_average_precision_at_r": "map_at_r"}
    inputs = clustered(500, 130) + (clustered(400, 130, seed=1) if with_gallery else ())
    theirs = AccuracyCalculator(include=tuple(names), k="max_bin_count").get_accuracy(*inputs)
    ours = retrieval_metrics(*inputs)
    assert ours["skipped_queries"] > 0
    assert [ours[name] for name in names.values()] == pytest.approx([100 * theirs[name] for name in names])


@pytest.mark.parametrize("shares", [2, 7, 45])
def test_parts_add_up_to_the_whole(shares):
    rows, labels = clustered(40, 12)
    parts = [query_scores(rows, labels, part=(i, shares)) for i in range(shares)]
    pd.testing.assert_frame_equal(pd.concat(parts), query_scores(rows, labels))
    assert summarise(pd.concat(parts[::-1])) == retrieval_metrics(rows, labels)


def test_map_worked_on_paper():
    # Partners at ranks 2 and 3, twice, and at ranks 1 and 3. AP@R stops at rank 2.
    table = query_scores(on_circle(0, 10, 25, 45, 200), list("abaac"), with_map=True)
    late, early = (1 / 2 + 2 / 3) / 2, (1 + 2 / 3) / 2
    np.testing.assert_allclose(table["average_precision"] / 100, [late, np.nan, late, early, np.nan])
    assert summarise(table)["map"] == pytest.approx(100 * (2 * late + early) / 3)
    assert summarise(table)["map_at_r"] == pytest.approx(100 / 3)


@pytest.mark.slow
@pytest.mark.parametrize("with_gallery", [False, True])
def test_average_precision_equals_scikit_learn(with_gallery):
    reference = pytest.importorskip("sklearn.metrics").average_precision_score
    queries, labels = clustered(90, 6, width=4)
    gallery, gallery_labels = clustered(120, 6, seed=1, width=4) if with_gallery else (queries, labels)
    expected = []
    for position, (query, label) in enumerate(zip(queries, labels, strict=True)):
        others = [j for j in range(len(gallery)) if with_gallery or j != position]
        expected.append(100 * reference(gallery_labels[others] == label, gallery[others] @ query))

    inputs = (queries, labels, gallery, gallery_labels) if with_gallery else (queries, labels)
    assert query_scores(*inputs, with_map=True)["average_precision"].tolist() == pytest.approx(expected)
    assert "average_precision" not in query_scores(*inputs)
    assert retrieval_metrics(*inputs, with_map=True) == retrieval_metrics(*inputs) | {
        "map": pytest.approx(np.mean(expected))
    }


def uneven_labels():
    """One class of 150 and one of 40 among classes of 1 to 4, shuffled."""
    sizes = [150, 40, *[1, 2, 3, 4] * 30]
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))


@pytest.mark.usefixtures("any_tile_size")
def test_classes_of_very_different_sizes_equal_a_slow_loop():
    labels = uneven_labels()
    rows = full_of_ties(len(labels), seed=0)
    assert retrieval_metrics(rows, labels) == pytest.approx(slow_metrics(rows, labels))
    parts = [query_scores(rows, labels, part=(share, 3)) for share in range(3)]
    pd.testing.assert_frame_equal(pd.concat(parts), query_scores(rows, labels), check_exact=True)


@pytest.mark.parametrize("with_gallery", [False, True])
def test_a_large_class_deepens_only_its_own_rankings(monkeypatch, with_gallery):
    labels = uneven_labels()
    rows = full_of_ties(len(labels), seed=0)
    depths = np.zeros(len(labels))

    def watched(*arguments):
        for queries, ranking in neighbours.rankings(*arguments):
            depths[queries] += ranking.positions.shape[1]
            yield queries, ranking

    monkeypatch.setattr(retrieval, "rankings", watched)
    query_scores(rows, labels, *((rows, labels) if with_gallery else ()))
    assert depths[labels == 0].min() >= 149
    assert depths[labels != 0].max() <= 40
