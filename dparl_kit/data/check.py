"""Looking over a data set before training on it: classes, the split, duplicates, unreadable and ignored files."""

import hashlib
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from dparl_kit.config import Config
from dparl_kit.data.files import missing_files
from dparl_kit.data.images import find_unreadable
from dparl_kit.data.split import Split, split_table
from dparl_kit.data.table import list_images
from dparl_kit.errors import UserError, listing


@dataclass(frozen=True, eq=False, repr=False)
class DataCheck:
    """What `check_data` found. It prints as a short summary."""

    classes: pd.DataFrame  # label, images, train, test, role
    duplicates: pd.DataFrame  # group, path, label, side, crosses_classes, crosses_split
    unreadable: pd.DataFrame  # path, cause
    ignored: pd.DataFrame  # path
    split: Split | None  # None where the data cannot be split with these settings
    problems: tuple[str, ...]  # what would stop training

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        counts = self.classes.images
        lines = [f"Images: {counts.sum():,}", f"Classes: {len(counts):,}"]
        if len(counts):
            lines[-1] += f" (images in each: {counts.min():,} to {counts.max():,}, median {counts.median():g})"
        if self.split:
            train, test = self.split.train, self.split.test
            lines.append(f"Training: {_size(train)}, stages: {self.split.stages}")
            lines.append(f"Scored on: {_size(test) if len(test) else 'nothing'}")
        groups = self.duplicates.drop_duplicates("group")
        lines.append(f"Groups of identical files: {len(groups):,}")
        if len(groups):
            lines[-1] += (
                f" ({groups.crosses_classes.sum():,} across classes, "
                f"{groups.crosses_split.sum():,} across training and test)"
            )
        lines += [f"Unreadable files: {len(self.unreadable):,}", f"Ignored files and folders: {len(self.ignored):,}"]
        lines.append("Ready to train." if self.ok else "Mend before training:")
        return "\n".join([*lines, *(textwrap.indent(problem, "  ") for problem in self.problems)])


def check_data(config: Config) -> DataCheck:
    """Decode every image of `config.data` and report what is wrong, raising only where there is no table to check."""
    table, ignored = list_images(config.data)
    paths = table.path.unique().tolist()
    causes = dict.fromkeys(missing_files(paths), "the file is missing")
    causes |= find_unreadable([path for path in paths if path not in causes])

    problems = []
    if causes:
        problems.append(f"Unreadable files:\n{listing((f'{path}: {cause}' for path, cause in causes.items()), 5)}")
    if loose := table.path[table.label == ""].tolist():
        problems.append(f"Images outside any class folder:\n{listing(loose, 5)}")
        table = table[table.label != ""]
    split = None
    try:
        split = split_table(table, config) if len(table) else None
    except UserError as error:
        problems.append(str(error))

    images = table[["path", "label"]].drop_duplicates("path").assign(side="")
    if split:
        images["side"] = "unused"
        images.loc[images.path.isin(split.train.path), "side"] = "train"
        images.loc[images.path.isin(split.test.path), "side"] = "test"
    return DataCheck(
        classes=_classes(images, split),
        duplicates=_duplicates(images[~images.path.isin(list(causes))]),
        unreadable=pd.DataFrame(sorted(causes.items()), columns=["path", "cause"]),
        ignored=pd.DataFrame({"path": ignored}, dtype=str),
        split=split,
        problems=tuple(problems),
    )


def _size(rows: pd.DataFrame) -> str:
    return f"{len(rows):,} images of {rows.label.nunique():,} classes"


def _classes(images: pd.DataFrame, split: Split | None) -> pd.DataFrame:
    marks = images.assign(images=1, train=images.side == "train", test=images.side == "test")
    classes = marks.groupby("label", sort=False)[["images", "train", "test"]].sum().reset_index()
    if split is None:
        return classes.assign(role="")
    roles = dict.fromkeys(split.test_classes, "held out")
    for label, stages in split.train.groupby("label").stage.unique().items():
        roles[label] = "stage " + ", ".join(map(str, stages))
    return classes.assign(role=[roles.get(label, "unused") for label in classes.label])


def _duplicates(images: pd.DataFrame) -> pd.DataFrame:
    """Files with equal bytes, numbered by group. Only files that share a size are read."""
    sizes = pd.Series([Path(path).stat().st_size for path in images.path], index=images.index)
    alike = images[sizes.duplicated(keep=False)]
    alike = alike.assign(group=[hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in alike.path])
    equal = alike[alike.group.duplicated(keep=False)]
    equal = equal.assign(group=equal.group.factorize()[0] + 1).sort_values("group", kind="stable")
    trained, scored = (equal.group.isin(equal.group[equal.side == side]) for side in ("train", "test"))
    equal = equal[["group", "path", "label", "side"]].assign(
        crosses_classes=equal.groupby("group").label.transform("nunique") > 1, crosses_split=trained & scored
    )
    return equal.reset_index(drop=True)
