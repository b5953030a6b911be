import shutil

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dparl_kit import Config, UserError
from dparl_kit.data.refusals import is_scorable
from dparl_kit.data.split import load_later_split, load_split, load_test, split_table
from dparl_kit.data.table import query_and_gallery


def table(classes, images=4, root="/photos", **columns):
    labels = [f"c{number}" for number in range(classes)] if isinstance(classes, int) else list(classes)
    rows = [(f"{root}/{label}/{number}.jpg", label) for label in labels for number in range(images)]
    return pd.DataFrame(rows, columns=["path", "label"]).assign(**columns)


def split(*tables, **settings):
    return split_table(pd.concat(tables, ignore_index=True), Config(**settings))


def stages_of(result):
    return [list(rows.label.unique()) for _, rows in result.train.groupby("stage")]


def on_disk(folder, *tables):
    rows = pd.concat(tables)
    rows["path"] = rows.path.str.lstrip("/")
    for path in rows.path:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(path)
    rows.to_csv(folder / "manifest.csv", index=False)
    return folder


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(4, 60), st.floats(0.01, 0.99), st.integers(0, 9), st.booleans())
def test_every_image_is_used_once_and_stages_are_even(classes, holdout, split_seed, shuffle):
    rows = table(classes, 2)
    result = split(rows, holdout=holdout, split_seed=split_seed, shuffle_classes=shuffle)
    assert sorted([*result.train.path, *result.test.path]) == sorted(rows.path)
    assert not result.train_classes & result.test_classes
    assert len(result.test_classes) == min(max(round(holdout * classes), 2), classes - 2)
    sizes = [len(stage) for stage in stages_of(result)]
    assert sum(sizes) == len(result.train_classes)
    assert min(sizes) >= max(2, max(sizes) - 1)
    assert list(result.train.stage.unique()) == list(range(1, min(10, sum(sizes) // 2) + 1))
    assert isinstance(result.train.index, pd.RangeIndex)
    assert list(result.test.index) == list(range(len(result.test)))


def test_the_held_out_classes_depend_on_split_seed_alone():
    rows = table(8)
    held = split(rows).test_classes
    assert held == {"c0", "c4", "c5", "c7"}  # a change here would change every user's test set
    assert split(rows[::-1], seed=5, shuffle_classes=True).test_classes == held
    assert split(rows, split_seed=1).test_classes != held


def test_classes_enter_in_order_of_first_appearance():
    rows = table(["9", "10", "z", "007", "7"])
    assert stages_of(split(rows, holdout=0, stages=2)) == [["9", "10", "z"], ["007", "7"]]
    assert split(rows, holdout=0).test.empty
    assert split(rows, holdout=0, stages=50, method="joint").stages == 1


def test_shuffling_keeps_the_manifests_stage_sizes():
    rows = [table("abc", stage=1), table("defghijk", stage=2)]
    shuffled = stages_of(split(*rows, holdout=0, shuffle_classes=True))
    assert [len(stage) for stage in shuffled] == [3, 8]
    assert shuffled[0] != ["a", "b", "c"]
    assert stages_of(split(*rows, holdout=0, shuffle_classes=True, seed=3)) == shuffled


def test_the_manifests_stages_are_renumbered_and_can_be_overridden():
    rows = [table("cd", stage=7), table("ab", stage=0), table("a", stage=7)]
    result = split(*rows, holdout=0)
    assert (result.stages, stages_of(result)) == (2, [["a", "b"], ["c", "d", "a"]])
    overridden = split(*rows, holdout=0, stages=3)
    assert stages_of(overridden) == [["c", "d"], ["a"], ["b"]]
    assert overridden.train.path.is_unique


def test_validation_leaves_the_test_classes_out_and_empty_stages_vanish():
    train = [table([f"c{n}"], split="train", stage=max(n, 5)) for n in range(12)]
    result = split(*train, table("xy", split="test"), validation=0.5, shots=1)
    assert result.train_classes | result.test_classes == {f"c{n}" for n in range(12)}
    assert (len(result.train), len(result.test)) == (6, 24)
    assert result.stages == len({max(int(label[1:]), 5) for label in result.train_classes}) < 7
    drawn = split(table(16), validation=0.25)
    assert drawn.train_classes | drawn.test_classes == split(table(16)).train_classes


def test_shots_are_nested_and_ignore_row_order_and_location():
    def kept(rows, shots, **settings):
        return {path.split("/c")[1] for path in split(rows, holdout=0, shots=shots, **settings).train.path}

    rows = table(4, 10)
    assert len(kept(rows, 2)) == 8
    assert kept(rows, 2) < kept(rows, 5) < kept(rows, 99)
    assert kept(table(4, 10, root="/else/where")[::-1], 2, seed=1) == kept(rows, 2)
    assert kept(rows, 2, split_seed=1) != kept(rows, 2)


def test_val_rows_count_only_without_a_test_set():
    train, val = table("ab", split="train"), table("cd", split="val")
    assert split(train, val, table("ef", split="test")).test_classes == {"e", "f"}
    assert split(train, val).test.equals(val.assign(split="test"))
    assert split(train).test.empty


def test_queries_and_gallery_keep_their_names():
    result = split(table("ab", split="train"), table("c", 1, "/q", split="query"), table("cd", 1, split="gallery"))
    assert list(result.test.split) == ["query", "gallery", "gallery"]
    assert [list(side) for side in query_and_gallery(result.test)] == [[0], [1, 2]]
    for rows in (table("a"), table("a", split="test")):
        queries, gallery = query_and_gallery(rows)
        assert (list(queries), gallery) == ([0, 1, 2, 3], None)


def test_what_is_left_of_a_test_set_may_not_be_scorable():
    assert is_scorable(table("ab", split="test"), "open")
    assert not is_scorable(table("a", split="test"), "open")
    assert not is_scorable(table("ab", split="test")[:0], "closed")
    assert is_scorable(table("ab", 1, split="test"), "closed")


TRAIN = table("ab", split="train")


@pytest.mark.parametrize(
    ("tables", "settings", "message"),
    [
        ([table(3)], {}, "at least 4 classes.*has 3.*holdout=0"),
        ([table(4)], {"validation": 0.5}, "validation=0.5 needs at least 4"),
        ([table(8)], {"stages": 5}, "stages=5 is more than .* 4"),
        ([table(8)], {"stages": 4}, "first stage has 1 class.*classes: 4, stages: 4"),
        ([table(1)], {"holdout": 0}, "Add another class"),
        ([table("a", stage=1), table("bcd", stage=2)], {"holdout": 0}, "first stage has 1 class, 'a'"),
        ([table(4, 1)], {}, "No query has a partner"),
        ([table(4, 1)], {"protocol": "closed"}, "no image to hold out"),
        ([table("ab", split="test")], {}, "no training images"),
        ([TRAIN, table("bc", root="/t", split="test")], {}, "protocol=closed.\n  b$"),
        ([TRAIN, table("a", 1, split="test")], {"protocol": "closed"}, "training and test:\n  /photos/a/0.jpg$"),
        ([TRAIN, table("c", split="query")], {}, "both query and gallery rows"),
        ([TRAIN, table("c", split="gallery"), table("d", split="test")], {}, "has gallery and test rows"),
        ([TRAIN, table("c", split="query"), table("de", split="gallery")], {}, "No query has a partner"),
        ([TRAIN, table("c", split="query"), table("cd", split="gallery")], {}, "find themselves"),
        ([TRAIN, table("c", split="test")], {}, "test set has only one class, 'c'"),
        ([TRAIN, table("c", split="val")], {}, "test set has only one class, 'c'"),
        ([TRAIN, table("cd", 1, "/q", split="query"), table("c", split="gallery")], {}, "gallery has only one class"),
    ],
)
def test_refusals(tables, settings, message):
    with pytest.raises(UserError, match=message):
        split(*tables, **settings)


def test_closed_protocol_holds_out_images():
    rows = [table("abc", 8), table("d", 1)]
    result = split(*rows, protocol="closed", holdout=0.25)
    assert result.train.label.value_counts().to_dict() == {"a": 6, "b": 6, "c": 6, "d": 1}
    assert result.test.label.value_counts().to_dict() == {"a": 2, "b": 2, "c": 2}
    tuning = split(*rows, protocol="closed", holdout=0.25, validation=0.5)
    assert len(tuning.test) == 9
    assert sorted([*tuning.train.path, *tuning.test.path]) == sorted(result.train.path)


def test_closed_protocol_takes_the_manifests_images_of_training_classes():
    unseen = table("z", split="test")
    result = split(TRAIN, table("ab", 1, "/t", split="test"), unseen, protocol="closed")
    assert (len(result.train), list(result.test.path)) == (8, ["/t/a/0.jpg", "/t/b/0.jpg"])
    drawn = split(TRAIN, unseen, protocol="closed")
    assert (len(drawn.train), drawn.test_classes) == (4, {"a", "b"})


@pytest.mark.parametrize("link", ["photos/c/0.jpg", "photos/c"])
def test_a_link_is_the_same_file(tmp_path, link):
    config = Config(data=on_disk(tmp_path, TRAIN, table("cd", split="test")))
    assert load_split(config).test_classes == {"c", "d"}
    (tmp_path / link).rename(tmp_path / "away")
    (tmp_path / link).symlink_to(tmp_path / link.replace("/c", "/a"))
    with pytest.raises(UserError, match=r"a/0\.jpg, which is also .*c/0\.jpg"):
        load_split(config)


def test_a_later_stage_equals_that_stage_of_a_whole_run(tmp_path):
    config = Config(data=on_disk(tmp_path / "all", table("abcd", 6)), holdout=0, shots=2, split_seed=4)
    whole = load_split(config)
    shutil.copytree(tmp_path / "all/photos/d", tmp_path / "new/d")
    later = load_later_split(config.replace(data=tmp_path / "new"), split(table("ab"), holdout=0))
    expected = whole.train[whole.train.label == "d"].reset_index(drop=True)
    assert later.train.equals(expected.assign(path=expected.path.str.replace("all/photos", "new")))


@pytest.mark.parametrize(
    ("label", "message"), [("7", "held out"), ("7.0", "held out"), ("Kefir", "'Kefir' and 'kefir'")]
)
def test_a_later_stage_cannot_bring_a_held_out_class_under_any_spelling(tmp_path, label, message):
    earlier = split(TRAIN, table(["7", "kefir"], split="test"))
    with pytest.raises(UserError, match=message):
        load_later_split(Config(data=on_disk(tmp_path, table([label]))), earlier)


def test_a_stage_and_a_test_set_each_need_only_their_own_files(tmp_path):
    on_disk(tmp_path, TRAIN, table("c", split="test"), table("d", root="/more", split="test"))
    earlier = split(table("xy"), holdout=0)
    (tmp_path / "photos/c").rename(tmp_path / "away")
    assert load_later_split(Config(data=tmp_path), earlier).train_classes == {"a", "b"}
    (tmp_path / "away").rename(tmp_path / "photos/c")
    with pytest.raises(UserError, match=r"both training and test:\n.*a/0\.jpg"):
        load_later_split(Config(data=tmp_path), earlier, test=tmp_path / "photos")
    shutil.rmtree(tmp_path / "photos/a")
    assert set(load_test(tmp_path).label) == {"c", "d"}
    everything = load_test(tmp_path / "photos")
    assert (set(everything.label), set(everything.split)) == ({"b", "c"}, {"test"})
    with pytest.raises(UserError, match="only training images"):
        load_test(on_disk(tmp_path / "other", TRAIN))
