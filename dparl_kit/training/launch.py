"""`train` starts a run, and `learn` adds a stage to a finished one."""

import os

import pandas as pd

from dparl_kit.config import LOGISTICS, Config
from dparl_kit.data.files import missing_files
from dparl_kit.data.refusals import is_scorable
from dparl_kit.data.split import Split, load_later_split, load_split
from dparl_kit.data.table import Data
from dparl_kit.errors import UserError, require_one_of
from dparl_kit.results.checkpoints import read_checkpoint
from dparl_kit.results.loading import require_same_code, require_same_weights, with_moved_weights
from dparl_kit.results.run import Run
from dparl_kit.training.plan import Lineage, Plan
from dparl_kit.training.progress import Reporter, Watcher
from dparl_kit.training.resuming import finish
from dparl_kit.training.stage import with_digests

# A later stage may be read and trained in another way or place, but it is a stage of the same model.
CHANGEABLE = (
    *LOGISTICS,
    *("labels", "precision", "weights", "generator_weights"),
    *("loss", "margin", "absent_weight", "projector", "contrast"),
    *("augment", "min_crop", "flip", "recolour", "patch_share"),
    *("epochs", "batch_size", "per_class", "lr", "backbone_lr", "weight_decay", "warmup"),
)


def train(config: Config, progress: Watcher | bool = True) -> Run:
    """Train, resume, or return the finished run with these settings.

    `progress` is `True` for a bar, `False` for silence, or a function that takes each `Progress`.
    """
    return finish(Plan.of(config, load_split(config)), progress)


def find_run(config: Config) -> Run | None:
    """The run with these settings, this data and this code, finished or not, if there is one. It trains nothing."""
    return Plan.of(config, load_split(config)).existing()


def learn(
    run: str | os.PathLike[str] | Run,
    data: Data,
    test: Data | None = None,
    progress: Watcher | bool = True,
    **settings: object,
) -> Run:
    """One more stage from the images in `data` alone, as a new run beside the earlier one, which stays as it is.

    It is scored on the run's held-out images that are at hand, or on `test`. `summary["verdict"]` says how it went.
    """
    parent = Run(run)
    if not parent.finished:
        raise UserError(f"{parent.path} has {parent.finished_stages} of its {parent.stages} stages. Finish it first.")
    for name in settings:
        require_one_of("setting for a later stage", name, CHANGEABLE)
    given = {name: value for name, value in settings.items() if value is not None}
    config = with_moved_weights(parent).replace(**{"data": data, "out": parent.path.parent, "device": "auto"} | given)
    require_same_code(parent)
    read_checkpoint(parent, parent.stages)

    held_out_classes = parent.record["held_out"] if test is None else []
    split = load_later_split(config, Split(parent.split.train, parent.held_out), test, held_out_classes)
    lineage = Lineage(parent, with_digests(split.test), held_out_classes)
    plan = Plan.of(config, Split(split.train, _at_hand(lineage.held_out, config), split.notes), lineage=lineage)
    require_same_weights(parent, config, plan.weights)
    later = finish(plan, progress)
    Reporter(progress).say(later.summary["verdict"])
    return later


def _at_hand(test: pd.DataFrame, config: Config) -> pd.DataFrame:
    """The test images that are on the disk, as they are now; none if too few are left to score."""
    left = test[~test.path.isin(missing_files(test.path.tolist()))].drop(columns="digest")
    return with_digests(left.reset_index(drop=True) if is_scorable(left, config.protocol) else left[:0])
