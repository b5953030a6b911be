"""Dividing a table of images into training stages and a test set."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from dparl_kit.config import DEFAULT_STAGES, Config
from dparl_kit.data.copies import without_copies, without_copies_of
from dparl_kit.data.folders import Level
from dparl_kit.data.labels import respell
from dparl_kit.data.refusals import (
    explained_by,
    require_disjoint,
    require_rivals,
    require_scorable,
    require_trainable,
    require_two_classes,
)
from dparl_kit.data.sampling import draw_images, shuffled
from dparl_kit.data.table import Data, list_images, require_usable
from dparl_kit.errors import UserError, listing

TRAIN_COLUMNS = ["path", "label", "stage"]
TEST_COLUMNS = ["path", "label", "split"]


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """What a run trains on and what it is scored on."""

    train: pd.DataFrame  # path, label, stage (1, 2, ...), sorted by stage
    test: pd.DataFrame  # path, label, split (all "test", or "query" and "gallery"); empty where unscored
    notes: tuple[str, ...] = ()  # what was left out of the data, or how it was read

    @property
    def stages(self) -> int:
        return int(self.train.stage.max())

    @property
    def train_classes(self) -> set[str]:
        return set(self.train.label.unique())

    @property
    def test_classes(self) -> set[str]:
        return set(self.test.label.unique())

    def __repr__(self) -> str:
        return (
            f"Split(train: {len(self.train):,} images, {len(self.train_classes):,} classes, stages={self.stages}; "
            f"test: {len(self.test):,} images, {len(self.test_classes):,} classes)"
        )


def load_split(config: Config) -> Split:
    """Read `config.data` and split it. Whatever would make training or scoring meaningless is refused here."""
    found = list_images(config.data, level=config.labels, needs_labels=True)
    return split_table(require_usable(used_rows(found.table)), config, found.notes)


def split_table(table: pd.DataFrame, config: Config, notes: Iterable[str] = ()) -> Split:
    """Split a table that `list_images` gave, with its notes."""
    notes = list(notes)
    with explained_by(notes):
        train, test = _given_sides(table, config)
        draws_test = config.holdout > 0 and test.empty and (config.protocol == "closed" or "split" not in table)
        is_scored = draws_test or config.validation > 0 or not test.empty

        rows, copies = without_copies(pd.concat([train.assign(split="train"), test]))
        notes += copies
        train = rows[rows.split == "train"]
        test = rows[rows.split != "train"]
        if draws_test:
            train, test = _hold_out(train, config, "holdout")
        if config.validation:
            train, test = _hold_out(train, config, "validation")
        if is_scored:
            require_scorable(test, config.protocol)
        notes += _describe_trained_queries(train, test)
        split = Split(_in_stages(train, config), test[TEST_COLUMNS].reset_index(drop=True), tuple(notes))
        require_trainable(split.train, config)
    return split


def load_later_split(config: Config, earlier: Split, test: Data | None = None, held_out: Iterable[str] = ()) -> Split:
    """All the training images of `config.data`, as the stage after `earlier`, whose files may be away.

    It is scored on `test` if that is given, and otherwise as `earlier` is. `held_out` classes cannot be trained on.
    """
    found = list_images(config.data, level=config.labels, needs_labels=True)
    new = require_usable(_train_rows(found.table, config)).drop_duplicates(["path", "label"])
    held_out = set(held_out)
    new = new.assign(label=respell(new.label, earlier.train_classes | earlier.test_classes | held_out))
    if test is None and config.protocol == "open":
        held_out |= earlier.test_classes
    held_out -= earlier.train_classes  # queries may show products that are trained on
    if refused := held_out.intersection(new.label.unique()):
        raise UserError(
            "These classes are held out for scoring, so they cannot be trained on. Remove them from "
            f"the new images, or score on other classes with test=<folder>.\n{listing(sorted(refused), 1000)}"
        )

    notes = list(found.notes)
    if test is None:
        scored = earlier.test
        require_disjoint(new, scored, config.protocol)
    else:
        scored, test_notes = _read_test(test, config.protocol, config.labels)
        scored = scored.assign(label=respell(scored.label, earlier.train_classes | set(new.label.unique())))
        require_disjoint(pd.concat([earlier.train, new]), scored, config.protocol)
        searching, copies = without_copies_of(scored[scored.split != "gallery"], earlier.train, "training")
        scored = scored[(scored.split == "gallery") | scored.index.isin(searching.index)]
        notes += test_notes + copies
        with explained_by(notes):
            require_scorable(scored, config.protocol)
        scored = scored[TEST_COLUMNS].reset_index(drop=True)

    new, copies = without_copies(new)
    new, leaks = without_copies_of(new, scored[scored.split != "gallery"], "held-out")
    if new.empty:
        raise UserError("\n".join(["No new image is left to train on.", *leaks]))
    new = _keep_shots(new, config).assign(stage=earlier.stages + 1)
    require_rivals(new, config)
    notes += _describe_trained_queries(pd.concat([earlier.train, new]), scored)
    return Split(new[TRAIN_COLUMNS].reset_index(drop=True), scored, (*notes, *copies, *leaks))


def load_test(data: Data, protocol: str = "open", level: Level | None = None) -> pd.DataFrame:
    """The test rows of `data`, or all its images where it has no splits, in the form of `Split.test`."""
    test, notes = _read_test(data, protocol, level)
    with explained_by(notes):
        require_scorable(test, protocol)
    return test[TEST_COLUMNS].reset_index(drop=True)


def used_rows(table: pd.DataFrame) -> pd.DataFrame:
    """The table without its val rows, unless they have to stand in for a test set."""
    if "split" not in table:
        return table
    if table.split.isin(["test", "query", "gallery"]).any():
        return table[table.split != "val"]
    return table.assign(split=table.split.mask(table.split == "val", "test"))


def _describe_trained_queries(train: pd.DataFrame, test: pd.DataFrame) -> list[str]:
    queried = set(test.label[test.split == "query"].unique())
    trained = queried.intersection(train.label.unique())
    if not trained:
        return []
    return [
        f"{len(trained):,} of the queries' {len(queried):,} classes are also trained on. For those, the scores tell "
        f"how new photos of known classes are found, and nothing about unseen classes:\n{listing(sorted(trained), 3)}"
    ]


def _given_sides(table: pd.DataFrame, config: Config) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The training and test rows as the data gives them. Without splits, all are training rows."""
    train = _train_rows(table, config)
    test = _test_rows(table)
    if config.protocol == "closed":
        test = _as_test(test[test.label.isin(train.label.unique())])
    require_disjoint(train, test, config.protocol)
    return train, test


def _train_rows(table: pd.DataFrame, config: Config) -> pd.DataFrame:
    if table.empty:
        raise UserError("No images were given.")
    train = table[table.split == "train"] if "split" in table else table
    if train.empty:
        raise UserError(f"{config.data} has no training images, only the splits {', '.join(table.split.unique())}.")
    return train


def _test_rows(table: pd.DataFrame) -> pd.DataFrame:
    if "split" not in table:
        return _as_test(table[:0])
    table = used_rows(table)
    return table[table.split != "train"]


def _as_test(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.drop_duplicates(["path", "label"]).assign(split="test")


def _read_test(data: Data, protocol: str, level: Level | None) -> tuple[pd.DataFrame, list[str]]:
    found = list_images(data, level=level, needs_labels=True)
    test = _test_rows(found.table) if "split" in found.table else _as_test(found.table)
    if test.empty:
        raise UserError("The data given as a test set has only training images, or none.")
    test, copies = without_copies(require_usable(_as_test(test) if protocol == "closed" else test))
    return test, found.notes + copies


def _hold_out(train: pd.DataFrame, config: Config, setting: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Set aside the fraction that `setting` gives: of the classes, or of each class's images in the closed protocol."""
    fraction = getattr(config, setting)

    def share(total: int, least: int) -> int:
        """The fraction of `total`, with at least `least` taken and as many left."""
        return min(max(round(fraction * total), least), total - least)

    if config.protocol == "closed":
        held = draw_images(train, lambda images: share(images, least=1), config.split_seed, setting)
        if not held.any():
            raise UserError(f"{setting}={fraction} finds no image to hold out: each class has only one to train on.")
    else:
        classes = shuffled(train.label.unique(), config.split_seed, setting)
        require_two_classes(classes)
        if len(classes) < 4:
            raise UserError(
                f"{setting}={fraction} needs at least 4 classes, 2 to train on and 2 to score, but has {len(classes)}: "
                f"{', '.join(sorted(classes))}. Add classes, set {setting}=0 to train on them all, or set "
                "protocol=closed to hold out images instead."
            )
        held = train.label.isin(classes[: share(len(classes), least=2)]).to_numpy()
    return train[~held], _as_test(train[held])


def _in_stages(train: pd.DataFrame, config: Config) -> pd.DataFrame:
    # Stages come before shots, which could otherwise change the order in which classes first appear.
    train = train.assign(stage=_stage_of_rows(train, config)).drop_duplicates(["path", "stage"])
    train = _keep_shots(train, config)
    without_gaps = train.stage.rank(method="dense").astype("int64")
    return train.assign(stage=without_gaps).sort_values("stage", kind="stable")[TRAIN_COLUMNS].reset_index(drop=True)


def _stage_of_rows(train: pd.DataFrame, config: Config) -> pd.Series | int:
    """Each row's stage; the numbers may have gaps."""
    classes = list(train.label.unique())
    require_two_classes(classes)
    if config.joint:
        return 1
    if config.shuffle_classes:
        classes = shuffled(classes, config.split_seed, "order")
    if config.stages is None and "stage" in train:
        if not config.shuffle_classes:
            return train.stage.astype("int64")
        slots = sorted(train.groupby("label").stage.min())  # each stage keeps its number of new classes
    else:
        stages = config.stages or min(DEFAULT_STAGES, len(classes) // 2)
        if stages > len(classes):
            raise UserError(
                f"stages={stages} is more than the number of training classes, {len(classes)}. "
                f"Set stages to {len(classes) // 2} or fewer."
            )
        slots = sorted(position % stages for position in range(len(classes)))  # early stages take the remainder
    return train.label.map(dict(zip(classes, slots, strict=True)))


def _keep_shots(train: pd.DataFrame, config: Config) -> pd.DataFrame:
    shots = config.shots
    return train if shots is None else train[draw_images(train, lambda _: shots, config.split_seed, "shots")]
