"""The rows of a sweep, gathered into variants whose scores are averaged over the seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dparl_kit.config import SETTINGS, Config
from dparl_kit.errors import UserError, require_one_of
from dparl_kit.results.run import CLASS_COLUMNS, Run
from dparl_kit.results.uncertainty import FEWEST_TO_COMPARE, mean_interval
from dparl_kit.studies.labels import differing_settings, label, setting_text, stated_settings
from dparl_kit.studies.tables import Table

PRETRAINED = label("zero_shot")
DIFFERENCE = "{difference:+.1f} ({low:.1f} to {high:.1f})"


class Column(NamedTuple):
    title: str
    format: str = ".1f"
    pretrained: str | None = None  # the column of a sweep that holds the pretrained backbone's value

    def text(self, mean: float, deviation: float) -> str | None:
        """As in `61.2 ± 0.4`. What is the same for every seed has no spread to show."""
        if pd.isna(mean):
            return None
        if deviation > 0:
            return f"{mean:{self.format}} ± {deviation:{self.format}}"
        return f"{mean:{self.format}}"


COLUMNS = {
    "mean_recall_at_1": Column("Mean Recall@1", pretrained="zero_shot_recall_at_1"),
    "last_recall_at_1": Column("Last Recall@1", pretrained="zero_shot_recall_at_1"),
    "mean_map_at_r": Column("Mean MAP@R", pretrained="zero_shot_map_at_r"),
    "last_map_at_r": Column("Last MAP@R", pretrained="zero_shot_map_at_r"),
    "mean_top_1": Column("Mean top-1"),
    "last_top_1": Column("Last top-1"),
    "forgetting": Column("Forgetting", ".2f"),
    "parameters": Column("Learned parameters", ",.0f"),
    "train_seconds": Column("Training (s)"),
    "score_seconds": Column("Scoring (s)"),
}
# The columns of a table. Figures show the first two.
OPEN_WORLD = ("mean_recall_at_1", "mean_map_at_r", "last_recall_at_1", "forgetting")
CLOSED_WORLD = ("mean_top_1", "last_top_1")


class Variant(NamedTuple):
    config: Config  # of its first seed
    series: str  # its label without the study's `x`


class Study:
    """Rows of `dk.sweep` or `dk.runs`, for `study.table()`, `dk.plot_study` and `dk.plot_stages`.

    Runs that differ only in their seed are one variant. `x` names a numeric setting to plot along. `paper` has columns
    of figures to quote, by the variant's label or by the value of `x`, and `source` says what they are.
    """

    def __init__(
        self,
        runs: pd.DataFrame,
        title: str = "Results",
        *,
        x: str | None = None,
        paper: pd.DataFrame | Mapping[str, Mapping[Any, float]] | None = None,
        source: str = "",
    ) -> None:
        if "method" not in runs or runs.method.isna().all():
            raise UserError("A study needs at least one row of dk.sweep or dk.runs.")
        runs = runs.dropna(subset="method")  # `dk.runs` lists folders that it cannot read, too
        if x is not None:
            require_one_of("setting", x, SETTINGS)
            if runs[x].isna().any() or not pd.api.types.is_numeric_dtype(runs[x]):
                raise UserError(f"x must be a setting that is a number in every run, and {x} is not.")
            runs = runs.sort_values(x, kind="stable")
        self.title = title
        self.x = x
        self.paper = pd.DataFrame(paper, dtype=float)
        self.source = source

        configs = [_config(row) for row in runs.to_dict("records")]
        names = runs.variant.fillna("").tolist() if "variant" in runs else [""] * len(runs)
        series = _series(names, configs, x)
        labels = series
        if x is not None:
            labels = [f"{name}, {setting_text(config, x)}" for name, config in zip(series, configs, strict=True)]
        self.runs = _number_repeats(runs.assign(variant=labels).reset_index(drop=True))
        firsts = self.runs.variant.drop_duplicates()
        self.variants = {name: Variant(configs[row], series[row]) for row, name in firsts.items()}
        self.configs = [variant.config for variant in self.variants.values()]
        self.differing = differing_settings(self.configs)
        self.systems_differ = len({config.name for config in self.configs}) > 1

    def __repr__(self) -> str:
        return f"Study({self.title}: {len(self.variants)} variants, {len(self.runs)} runs)"

    @property
    def finished(self) -> pd.DataFrame:
        return self.runs[self.runs.finished.astype(bool)]

    @property
    def columns(self) -> tuple[str, ...]:
        """The scores that the study is judged by."""
        return CLOSED_WORLD if all(config.protocol == "closed" for config in self.configs) else OPEN_WORLD

    @property
    def caption(self) -> str:
        """What all variants share: the data, the preset, each departure from it, and the number of seeds."""
        config = min(self.configs, key=lambda config: config.joint)  # which has the true number of stages
        shared = [name for name in stated_settings(self.configs) if name not in self.differing]
        parts = []
        if "data" in shared:
            parts.append("Generated demo set" if config.data == "demo" else f"Data: {config.data_name}")
        if not self.systems_differ:
            parts.append(label(config.name))
        if "preset" in shared:
            parts.append(f"{config.preset} preset")
        if departures := [setting_text(config, name) for name in shared if name not in ("data", "preset")]:
            parts.append(", ".join(departures))
        seeds = self.runs.seed.nunique()
        return " · ".join([*parts, "1 seed" if seeds == 1 else f"{seeds} seeds"])

    def run(self, variant: str) -> Run | None:
        """The first finished run of the variant with this label."""
        paths = self.finished.path[self.finished.variant == variant]
        return Run(paths.iloc[0]) if len(paths) else None

    def over_seeds(self, column: str | None) -> pd.DataFrame:
        """For each variant, a column's `mean` and sample `deviation`. They are NaN where no run has a value."""
        values = pd.Series(self.finished.get(column), index=self.finished.index, dtype=float)
        return values.groupby(self.finished.variant).agg(mean="mean", deviation="std").reindex(list(self.variants))

    def pretrained(self, column: str) -> pd.Series:
        """For each variant, what its pretrained backbone scores."""
        return self.over_seeds(COLUMNS[column].pretrained)["mean"]

    def differences(self, against: str | None = None) -> pd.DataFrame:
        """Each variant's `difference` in mean Recall@1 from one of them, by default the first.

        `low` and `high` are its 95% interval, paired over the queries. A variant that had other queries is left out.
        """
        against = against or next(iter(self.variants))
        require_one_of("variant", against, self.variants)
        reference, test_set, rows = self._class_scores(against), self._test_set(against), {}
        for name in self.variants:
            if name == against:
                continue
            scores = self._class_scores(name)
            if min(len(scores), len(reference)) >= FEWEST_TO_COMPARE and self._test_set(name) == test_set:
                gains = scores.recall_at_1 - reference.recall_at_1
                rows[name] = (np.average(gains, weights=scores.queries), *mean_interval(gains, scores.queries))
        return pd.DataFrame.from_dict(rows, orient="index", columns=["difference", "low", "high"])

    def table(self, columns: Sequence[str] | None = None, against: str | None = None) -> Table:
        """A row for each variant and for the pretrained backbone. `columns` may add `parameters` and the times.

        Beside mean Recall@1 stand the `differences` from the variant `against`.
        """
        columns = columns or self.columns
        numbers = self._numbers(columns)
        against = against or next(iter(self.variants))
        differences = self.differences(against) if "mean_recall_at_1" in columns else pd.DataFrame()
        paper = self._quoted(numbers.index)

        cells = pd.DataFrame(index=numbers.index)
        if numbers.settings.notna().any():
            cells["Settings"] = numbers.settings
        for name in columns:
            cells[COLUMNS[name].title] = list(map(COLUMNS[name].text, numbers[name], numbers[f"{name}_deviation"]))
            if name == "mean_recall_at_1" and len(differences):
                cells["Difference"] = differences.apply(lambda row: DIFFERENCE.format(**row), axis=1)
                numbers = numbers.join(differences)
        if "pretrained_recall_at_1" in numbers:
            cells[f"{PRETRAINED}'s Recall@1"] = numbers.pretrained_recall_at_1.map("{:.1f}".format, na_action="ignore")
        if numbers.failed.notna().any():
            cells["Failed runs"] = numbers.failed
        cells = cells.join(paper.map("{:.2f}".format, na_action="ignore").add_prefix("Paper: "))

        numbers = numbers.join(paper.add_prefix("quoted ")).round(3).assign(shared_settings=self.caption)
        footnote = self._footnote(columns, against if len(differences) else None)
        return Table(cells.reset_index(names="Variant"), self.title, footnote, numbers.reset_index(names="variant"))

    def _stored_runs(self, variant: str) -> list[Run]:
        """The variant's finished runs; none if the folder of one is gone."""
        paths = self.finished.path[self.finished.variant == variant]
        return [Run(path) for path in paths] if all(Path(path).is_dir() for path in paths) else []

    def _test_set(self, variant: str) -> set[tuple[str, ...]]:
        """What the variant was scored on, by content."""
        tables = [run.split.test[["digest", "label", "split"]] for run in self._stored_runs(variant)]
        return {row for table in tables for row in table.itertuples(index=False, name=None)}

    def _class_scores(self, variant: str) -> pd.DataFrame:
        """Each test class's means over the variant's stages and seeds; none if a run lacks them."""
        tables = [run.class_scores(stage) for run in self._stored_runs(variant) for stage in range(1, run.stages + 1)]
        if not tables or any(table.empty for table in tables):
            return pd.DataFrame(columns=CLASS_COLUMNS)
        return pd.concat(tables).groupby("label").mean()

    def _numbers(self, columns: Sequence[str]) -> pd.DataFrame:
        numbers = pd.DataFrame(index=list(self.variants))
        for column in columns:
            require_one_of("column", column, COLUMNS)
            numbers[[column, f"{column}_deviation"]] = self.over_seeds(column)
        return self._with_pretrained(numbers, columns).assign(
            seeds=self.finished.variant.value_counts().astype("Int64"),
            failed=self.runs.variant.drop(self.finished.index).value_counts().astype("Int64"),
            settings=pd.Series({name: self._unstated(name) for name in self.variants}),
        )

    def _with_pretrained(self, numbers: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
        """Add the pretrained backbone: as a first row, or as a column where the variants' backbones or data differ."""
        scores = pd.DataFrame({column: self.pretrained(column) for column in columns}).dropna(how="all")
        if scores.empty:
            return numbers
        if (scores.max() - scores.min() > 0.05).any():
            return numbers.assign(pretrained_recall_at_1=self.pretrained("mean_recall_at_1"))
        if PRETRAINED in self.variants or any(config.name == "zero_shot" for config in self.configs):
            return numbers
        return pd.concat([scores.mean().to_frame(PRETRAINED).T, numbers])[numbers.columns]

    def _unstated(self, name: str) -> str | None:
        """What sets a variant apart, and is stated neither by its label nor by the caption."""
        config = self.variants[name].config
        own = stated_settings([config])
        texts = [setting_text(config, setting) for setting in self.differing if setting in own]
        if self.systems_differ:
            texts.insert(0, label(config.name))
        return ", ".join(text for text in texts if text not in name.split(", ") and text != name) or None

    def _quoted(self, labels: pd.Index) -> pd.DataFrame:
        """The paper's figures for these rows."""
        keys = list(labels)
        if self.x is not None:
            keys = [getattr(self.variants[name].config, self.x) if name in self.variants else name for name in labels]
        return self.paper.reindex(keys).set_axis(labels)

    def _footnote(self, columns: Sequence[str], against: str | None) -> str:
        sentences = [self.caption]
        if any(column.startswith("mean_") for column in columns):
            sentences.append("Means are over the stages")
        if self.runs.seed.nunique() > 1:
            sentences.append("± is the standard deviation over the seeds")
        if against:
            sentences.append(f"Differences are from {against}, with 95% intervals, paired over the scored classes")
        if not self.paper.empty:
            quoted = "Paper columns are quoted, from other data"
            sentences.append(f"{quoted}: {self.source}" if self.source else quoted)
        return ". ".join(sentences) + "."


def _config(row: Mapping[Any, Any]) -> Config:
    """The settings in a row. Where one is `None`, pandas has put NaN."""
    settings = {name: row[name] for name in ("preset", *SETTINGS) if name in row}
    for name, value in settings.items():
        if pd.api.types.is_scalar(value) and pd.isna(value):
            settings[name] = None
    return Config(**settings)


def _series(names: list[str], configs: list[Config], x: str | None) -> list[str]:
    """A label for each run: its variant's name, or else its system's, and what varies among the runs of that name."""
    labels = [""] * len(configs)
    for name in set(names):
        namesakes = {row: config for row, config in enumerate(configs) if names[row] == name}
        systems_vary = len({config.name for config in namesakes.values()}) > 1
        settings = [setting for setting in differing_settings(list(namesakes.values())) if setting != x]
        for row, config in namesakes.items():
            parts = [name] if name else []
            if systems_vary or not name:
                parts.append(label(config.name))
            labels[row] = ", ".join(parts + [setting_text(config, setting) for setting in settings])
    return labels


def _number_repeats(runs: pd.DataFrame) -> pd.DataFrame:
    """Two runs with one label and seed differ in what no setting shows, such as their code, so keep them apart."""
    runs = runs.drop_duplicates(["variant", "seed", "path"])
    repeats = runs.groupby(["variant", "seed"]).cumcount()
    return runs.assign(variant=runs.variant.where(repeats == 0, runs.variant + " (" + (repeats + 1).astype(str) + ")"))
