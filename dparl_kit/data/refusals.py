"""The splits that are refused, because training or scoring on them would mean nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import pandas as pd

from dparl_kit.config import Config
from dparl_kit.data.files import real_paths
from dparl_kit.data.table import query_and_gallery
from dparl_kit.errors import UserError, listing

ONE_CLASS_ADVICE = "Each class needs its own subfolder, or its own label in a manifest."


def is_scorable(test: pd.DataFrame, protocol: str) -> bool:
    """Whether a score on these images would mean something."""
    return not _why_unscorable(test, protocol)


def require_scorable(test: pd.DataFrame, protocol: str) -> None:
    if reason := _why_unscorable(test, protocol):
        raise UserError(reason)


def _why_unscorable(test: pd.DataFrame, protocol: str) -> str:
    if test.empty:
        return "No test image is left."
    kinds = set(test.split.unique())
    if kinds not in ({"test"}, {"query", "gallery"}):
        return (
            f"The test set has {' and '.join(sorted(kinds))} rows. It needs either both query and gallery rows, "
            "or only test rows, which are each ranked against the others."
        )
    queries, gallery = query_and_gallery(test)
    searched = test if gallery is None else test.iloc[gallery]
    if searched.label.nunique() < 2:
        return (
            f"The {'test set' if gallery is None else 'gallery'} has only one class, {searched.label.iloc[0]!r}, "
            f"so no answer could be wrong. {ONE_CLASS_ADVICE}"
        )
    if protocol == "closed":  # top-1 accuracy needs no partners
        return ""
    if gallery is None:
        has_partners = test.label.duplicated().any()
    else:
        if shared := _shared_files(test.iloc[queries], searched):
            return f"These files are in both query and gallery, so they would find themselves:\n{listing(shared)}"
        has_partners = test.label.iloc[queries].isin(searched.label.unique()).any()
    if not has_partners:
        return (
            f"No query has a partner: none of the {test.label.nunique():,} test classes has an image to search with "
            "and another to find. Add images of these classes."
        )
    return ""


def require_disjoint(train: pd.DataFrame, test: pd.DataFrame, protocol: str) -> None:
    """Refuse a file, or under the open protocol a class, that is listed for both training and test.

    Queries and a gallery may show trained classes, as a shop's do, and the gallery's own pictures may be trained on.
    """
    if test.empty:
        return
    if shared_files := _shared_files(train, test[test.split != "gallery"]):
        raise UserError(f"These files are in both training and test:\n{listing(shared_files)}")
    test = test[test.split == "test"]
    if protocol == "open" and (shared := set(train.label.unique()) & set(test.label.unique())):
        raise UserError(
            "The test classes must be unseen, but these are in both training and test. To test on other images of the "
            "training classes, give those the splits query and gallery to score a search, or to score a classifier, "
            f"set protocol=closed.\n{listing(sorted(shared))}"
        )


def _shared_files(one: pd.DataFrame, other: pd.DataFrame) -> list[str]:
    """The files that both tables list, under the same path or through a link."""
    here = real_paths(one.path.tolist())
    there = real_paths(other.path.tolist())
    pairs = sorted((here[real], there[real]) for real in here.keys() & there.keys())
    return [first if first == second else f"{first}, which is also {second}" for first, second in pairs]


def require_two_classes(classes: list[str]) -> None:
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no class left"
        raise UserError(f"The training images have {found}. Add another class. {ONE_CLASS_ADVICE}")


def require_trainable(train: pd.DataFrame, config: Config) -> None:
    first = train.label[train.stage == 1].unique()
    if len(first) < 2:
        classes = train.label.nunique()
        raise UserError(
            f"The first stage has 1 class, {first[0]!r}, and needs at least 2 to tell apart "
            f"(training classes: {classes}, stages: {train.stage.max()}). Set stages to {classes // 2} or fewer."
        )
    require_rivals(train, config)


def require_rivals(train: pd.DataFrame, config: Config) -> None:
    classes = train.groupby("stage").label.nunique()
    if config.absent_weight == 0 and config.choices.retention != "replay" and classes.min() == 1:
        raise UserError(
            f"Stage {classes.idxmin()} has one class, and absent_weight=0 masks all others, so it has nothing to tell "
            "apart. Set absent_weight above 0, or put more classes in the stage."
        )


@contextmanager
def explained_by(notes: list[str]) -> Iterator[None]:
    """Add the notes to a refusal, since what was left out may be its cause."""
    try:
        yield
    except UserError as error:
        if not notes:
            raise
        raise UserError("\n".join([str(error), *notes])) from error
