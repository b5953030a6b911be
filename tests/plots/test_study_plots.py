"""Figures of a study."""

import numpy as np
import pandas as pd
import pytest
from sweep_rows import row

import dparl_kit as dk
from dparl_kit.plots.studies import _curve_styles
from dparl_kit.plots.theme import colour


def traces(figure, name):
    return [trace for trace in figure.data if trace.name == name]


def test_rows_are_ranked_with_their_deviation_the_backbone_and_the_papers_figure():
    rows = [row(None, method="l2p"), row(40, method="coda"), row(50), row(54, seed=1)]
    study = dk.Study(pd.DataFrame(rows), paper={"Recall@1": {"CODA-Prompt": 76.11, "DPaRL": 80.8, "ER": 62.67}})
    figure = dk.plot_study(study, ranked=True)
    assert figure.layout.yaxis.ticktext == ("DPaRL", "CODA-Prompt", "L2P")
    recall, map_at_r = traces(figure, "DPaRL")
    assert (recall.x, recall.y, map_at_r.x) == ((52,), (0,), (26,))
    assert recall.error_x.array[0] == pytest.approx(np.std([50, 54], ddof=1))
    assert set(traces(figure, "Pretrained backbone")[0].x) == {30}
    assert traces(figure, "Paper: Recall@1")[0].x[:2] == (80.8, 76.11)
    assert [note.y for note in figure.layout.annotations if "failed" in note.text] == [2, 2]


def test_each_series_is_a_curve_along_x():
    gains = {"coda": 0, "dparl": 9}
    rows = [row(shots + gains[method], method=method, shots=shots) for method in gains for shots in (8, 2)]
    figure = dk.plot_study(dk.Study(pd.DataFrame(rows), x="shots"))
    curve = traces(figure, "DPaRL")[0]
    assert (curve.x, curve.y) == ((2, 8), (11, 17))
    assert traces(figure, "CODA-Prompt")[0].y == (2, 8)
    assert [trace.y for trace in traces(figure, "Pretrained backbone")] == [(30, 30), (15, 15)]


@pytest.mark.parametrize("x", [None, "rank"])
def test_a_study_whose_runs_all_failed_is_still_drawn(x):
    study = dk.Study(pd.DataFrame([row(None)]), x=x)
    assert "demo preset" in dk.plot_study(study).layout.title.subtitle.text
    assert not dk.plot_stages(study).data


@pytest.mark.slow
def test_stage_curves_are_means_over_the_seeds_each_in_its_own_colour(tiny):
    rows = dk.sweep(tiny.replace(stages=2, method="lora"), False, variants={"A": {}, "B": {"lr": 0.1}}, seed=[0, 1])
    figure = dk.plot_stages(dk.Study(rows))
    (a,), (b,) = traces(figure, "A"), traces(figure, "B")
    assert b.y == pytest.approx(np.mean([dk.Run(path).metrics.recall_at_1 for path in rows.path[2:]], axis=0))
    assert a.line.color != b.line.color


def test_systems_of_ones_own_never_share_a_colour():
    names = [name for name in (f"mine_{number}" for number in range(100)) if colour(name) == colour("mine_0")][:3]
    assert len(names) == 3
    styles = _curve_styles(dict(zip(names, names, strict=True)) | {"LoRA": "lora"})
    assert len({style["line"]["color"] for style in styles.values()}) == len(styles)
    assert styles["LoRA"]["line"]["color"] == colour("lora")
