"""What a run is to do, which folder holds it, and what that folder starts with."""

import json
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from dparl_kit import __version__
from dparl_kit.config import Config
from dparl_kit.data.split import Split
from dparl_kit.errors import UserError
from dparl_kit.model.hardware import Hardware
from dparl_kit.model.pretrained import frozen_models
from dparl_kit.results.fingerprint import fingerprint, format_1_weights, run_folder
from dparl_kit.results.run import FORMAT, HELD_OUT, METRICS, RECORD, SPLIT, STEPS, Run, write_table
from dparl_kit.storage import link, write_text
from dparl_kit.training.code_used import CodeUsed
from dparl_kit.training.guards import check_choices
from dparl_kit.training.stage import in_training_order, with_digests

TRAINING_FACTS = ["stage", "classes", "images", "loss", "parameters", "train_seconds"]


@dataclass(frozen=True, eq=False)
class Lineage:
    """What a run that adds a stage takes over."""

    parent: Run
    held_out: pd.DataFrame  # all images to score on, including those that are away
    held_out_classes: Iterable[str]  # that no later stage may train on, beside those of these images


@dataclass(frozen=True, eq=False)
class Plan:
    config: Config
    hardware: Hardware
    split: Split  # only the stages to train, in training order, and with each image's `digest`
    weights: list[str]  # the frozen models' digests
    code: CodeUsed
    lineage: Lineage | None = None

    @classmethod
    def of(
        cls, config: Config, split: Split, weights: list[str] | None = None, lineage: Lineage | None = None
    ) -> "Plan":
        """The `weights` of an earlier plan spare reading them again."""
        check_choices(config)
        hardware = Hardware.choose(config)
        weights = weights or [model.digest for model in frozen_models(config)]
        split = Split(in_training_order(split.train), with_digests(split.test), split.notes)
        return cls(config, hardware, split, weights, CodeUsed.of(config), lineage)

    @property
    def parent(self) -> Run | None:
        return self.lineage.parent if self.lineage else None

    @property
    def earlier_classes(self) -> list[list[str]]:
        return self.parent.record["classes"] if self.parent else []

    @cached_property
    def classes(self) -> list[list[str]]:
        """The labels of each stage."""
        new = [labels.unique().tolist() for _, labels in self.split.train.groupby("stage").label]
        return self.earlier_classes + new

    @property
    def first_stages(self) -> int:
        """The stages of the run that this lineage began with."""
        return self.parent.record["first_stages"] if self.parent else len(self.classes)

    @cached_property
    def fingerprint(self) -> str:
        code = self.code
        usual = self._fingerprint(code.unread_settings, weights=self.weights, code=code.changes)
        if (run := self._run_at(usual)) is not None:
            # Under one version, other code is an edit even where `release.json` knows nothing of it.
            is_edited = run.record["versions"]["dparl_kit"] == __version__ and run.record["code"]["kit"] != code.kit
            return self._fingerprint(weights=self.weights, code=code.changes | code.kit) if is_edited else usual
        if code.changes:
            earlier = self._fingerprint(weights=self.weights, code=code.earlier_changes)
        else:
            earlier = self._fingerprint(weights=format_1_weights(self.config), code="")
        run = self._run_at(earlier)
        return earlier if run is not None and run.record["versions"]["dparl_kit"] != __version__ else usual

    @property
    def path(self) -> Path:
        return run_folder(self.config, self.fingerprint)

    def existing(self) -> Run | None:
        return self._run_at(self.fingerprint)

    def create(self, normalisation: dict[str, list[float]]) -> None:
        """Make the run's folder. Its record comes last, so a folder that has one is whole."""
        config, held_out = self.config.with_full_paths(), set(self.split.test.label)
        if self.lineage is not None:
            self._inherit(self.lineage)
            held_out.update(self.lineage.held_out.label, self.lineage.held_out_classes)
        write_table(self.path / SPLIT, self._images)
        libraries = {name: version(name) for name in ("torch", "timm", "peft")}
        record = {
            "format": FORMAT,
            "fingerprint": self.fingerprint,
            "config": {"preset": config.preset} | config.settings | {"data": str(config.data)},
            "versions": {"dparl_kit": __version__, "python": platform.python_version(), **libraries},
            "device": str(self.hardware),
            "precision": self.hardware.precision,
            "normalisation": normalisation,
            "weights": self.weights,
            "code": self.code.record(),
            "parent": self.parent and self.parent.record["fingerprint"],
            "first_stages": self.first_stages,
            "classes": self.classes,
            "images": len(self._images),
            "held_out": sorted(held_out) if config.protocol == "open" else [],
        }
        write_text(self.path / RECORD, json.dumps(record, indent=1))

    def mend_split(self, run: Run) -> None:
        """Write an existing run's split again if it is damaged, or if the images that it lists have gone."""
        try:
            listed = {*run.split.train.path[run.split.train.stage > len(self.earlier_classes)], *run.split.test.path}
        except UserError:
            write_table(self.path / SPLIT, self._images)
            return
        if not all(Path(path).exists() for path in listed.difference(self.split.train.path, self.split.test.path)):
            write_table(self.path / SPLIT, self._images)

    def _fingerprint(self, unread: Iterable[str] = (), **facts: object) -> str:
        parent = self.parent and self.parent.record["fingerprint"]
        shared = {"precision": self.hardware.precision, "stages": len(self.classes), "parent": parent}
        return fingerprint(self.config, self.split, set(unread), **shared, **facts)

    def _run_at(self, fingerprint: str) -> Run | None:
        folder = run_folder(self.config, fingerprint)
        return Run(folder) if (folder / RECORD).exists() else None

    @cached_property
    def _images(self) -> pd.DataFrame:
        train = pd.concat([self.parent.split.train, self.split.train]) if self.parent else self.split.train
        table = pd.concat([train.assign(split="train").astype({"stage": "Int64"}), self.split.test])
        return table[["path", "label", "split", "stage", "digest"]]

    def _inherit(self, lineage: Lineage) -> None:
        parent = lineage.parent
        for stage in parent.saved_stages if self.config.keep == "all" else [parent.stages]:
            link(parent.checkpoint(stage), self.path / parent.checkpoint(stage).name)
        write_table(self.path / HELD_OUT, lineage.held_out)
        write_text(self.path / STEPS, parent.steps.to_csv(index=False))

        metrics, test, content = parent.metrics, self.split.test, ["label", "split", "digest"]
        if len(test) and test[content].to_numpy().tolist() != parent.split.test[content].to_numpy().tolist():
            # Scores on other images do not compare. The backbone and the parent's last stage are scored again.
            metrics = metrics.loc[metrics.stage.between(1, parent.stages - 1), TRAINING_FACTS]
        else:
            for file in filter(Path.exists, map(parent.class_scores_file, metrics.stage)):
                link(file, self.path / file.name)
            if len(test) and self.config.protocol == "open" and parent.class_scores().empty:
                metrics = metrics[metrics.stage < parent.stages]  # the verdict needs that stage's, class by class
        write_text(self.path / METRICS, metrics.to_csv(index=False))
