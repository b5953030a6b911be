"""A sweep's rows as variants: their labels, their caption and their table."""

import statistics

import pandas as pd
import pytest
from conftest import write_classes
from sweep_rows import row

import dparl_kit as dk


def study(*rows, **options):
    return dk.Study(pd.DataFrame(rows), **options)


def cells(*rows, **options):
    return study(*rows, **options).table().cells.set_index("Variant")


def test_seeds_are_averaged_under_the_pretrained_backbone():
    scores = [50, 53, 58]
    table = cells(*(row(score, seed=seed) for seed, score in enumerate(scores)), row(40, method="coda"))
    assert table["Mean Recall@1"].to_dict() == {
        "Pretrained backbone": "30.0",
        "DPaRL": f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}",
        "CODA-Prompt": "40.0",
    }
    assert table.index[0] == "Pretrained backbone"
    assert "Settings" not in table


def test_the_pretrained_backbone_has_one_row_whatever_its_label():
    table = cells(row(30, method="zero_shot"), row(50, preset="paper"))
    assert list(table.index) == ["Pretrained backbone, preset=demo", "DPaRL, preset=paper"]


def test_backbones_that_differ_are_not_averaged():
    table = cells(row(50, image_size=64, pretrained=20), row(60, image_size=96, pretrained=35))
    assert table["Pretrained backbone's Recall@1"].to_dict() == {
        "DPaRL, image_size=64": "20.0",
        "DPaRL, image_size=96": "35.0",
    }


def test_values_of_x_are_in_order_each_beside_the_papers_figure():
    rows = [row(rank / 10, rank=rank) for rank in (16, 64, 256, 128)]
    table = cells(*rows, x="rank", paper={"In-Shop": {64: 82.33, 128: 83.17, 768: 71.4}})
    assert list(table.index[1:]) == [f"DPaRL, rank={rank}" for rank in (16, 64, 128, 256)]
    assert table["Mean Recall@1"].tolist() == ["30.0", "1.6", "6.4", "12.8", "25.6"]
    assert table["Paper: In-Shop"].dropna().to_dict() == {"DPaRL, rank=64": "82.33", "DPaRL, rank=128": "83.17"}


def test_the_caption_names_the_preset_and_every_departure_and_no_path():
    settings = {"lr": 0.01, "epochs": 3, "shots": 4, "flip": False, "weights": "/home/me/vit.pth"}
    caption = study(row(preset="paper", data="/home/me/shop", out="/home/me/runs", **settings)).caption
    assert caption == (
        "Data: shop · DPaRL · paper preset · shots=4, weights=vit.pth, epochs=3, lr=0.01, flip=False · 1 seed"
    )


def test_a_named_variant_shows_what_it_changes():
    table = cells(
        row(variant="Plain", method="lora"),
        row(variant="Pairs", method="lora", loss="multi_similarity", per_class=4),
        row(variant="Augmented", method="lora", augment="randaugment"),
        row(variant="Mine", method="lora", tuning="dora", retention="ewc"),
    )
    assert table.Settings.dropna().to_dict() == {
        "Plain": "LoRA",
        "Pairs": "LoRA, loss=multi_similarity, per_class=4",
        "Augmented": "LoRA, augment=randaugment",
        "Mine": "dora + ewc",
    }


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ([row(loss="arcface"), row(loss="mine")], ["DPaRL, loss=arcface", "DPaRL, loss=mine"]),
        ([row(), row(preset="paper")], ["DPaRL, preset=demo", "DPaRL, preset=paper"]),
        ([row(preset="recommended", tuning="frozen")], ["Whitened backbone"]),
        ([row(variant="A", shots=2), row(variant="A"), row(variant="B")], ["A, shots=2", "A, shots=None", "B"]),
        ([row(variant="A"), row(variant="A", method="coda")], ["A, DPaRL", "A, CODA-Prompt"]),
        ([row(data="a/photos"), row(data="b/photos")], ["DPaRL, data=photos", "DPaRL, data=photos (2)"]),
        ([row(), row(), row(device="cpu", seed=1)], ["DPaRL"]),
    ],
)
def test_runs_share_a_label_only_if_they_differ_in_the_seed_alone(rows, labels):
    assert list(study(*rows).variants) == labels


def test_a_failed_run_is_counted_and_its_error_is_not_exported():
    table = study(row(), row(None, seed=1), row(None, method="coda")).table()
    assert table.cells.set_index("Variant")["Failed runs"].dropna().to_dict() == {"DPaRL": 1, "CODA-Prompt": 1}
    assert "/some/folder" not in table.to_csv() + table.to_markdown() + table.to_latex()
    assert "Failed runs" in repr(study(row(None)).table())


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [([], {}, "at least one row"), ([row()], {"x": "rnk"}, "'rank'"), ([row()], {"x": "fit"}, "a number")],
)
def test_a_wrong_study_is_refused(rows, options, message):
    with pytest.raises(dk.UserError, match=message):
        study(*rows, **options)


@pytest.mark.slow
def test_a_folder_of_runs_is_a_study_too(tiny):
    rows = dk.sweep(tiny.replace(stages=1), False, method=["lora", "static"], seed=[0, 1])
    from_rows, from_folder = (dk.Study(runs).table().cells for runs in (rows, dk.runs(tiny.out)))
    pd.testing.assert_frame_equal(from_folder, from_rows)


@pytest.mark.slow
def test_differences_are_those_of_the_means_and_only_between_runs_on_the_same_queries(tiny):
    variants = {"None": {"method": "zero_shot"}, "LoRA": {"method": "lora", "lr": 0.05}, "Other": {"holdout": 0.6}}
    study = dk.Study(dk.sweep(tiny.replace(stages=2), False, variants=variants, seed=[0, 1]))
    means, differences = study.over_seeds("mean_recall_at_1")["mean"], study.differences()
    assert list(differences.index) == ["LoRA"]
    assert differences.difference["LoRA"] == pytest.approx(means["LoRA"] - means["None"])
    assert differences.low["LoRA"] < differences.difference["LoRA"] < differences.high["LoRA"]
    assert study.differences("LoRA").high["None"] == pytest.approx(-differences.low["LoRA"])
    assert study.table().cells.set_index("Variant").Difference.notna().sum() == 1


@pytest.mark.slow
def test_other_photos_of_the_same_classes_are_not_the_same_queries(tiny, tmp_path):
    seeds = {"photos": 0, "copies": 0, "others": 1}
    variants = {name: {"data": write_classes(tmp_path / name, range(14), images=3, seed=seeds[name])} for name in seeds}
    study = dk.Study(dk.sweep(tiny.replace(method="zero_shot", stages=1), False, variants=variants))
    assert study.differences().difference.to_dict() == {"copies": 0}
