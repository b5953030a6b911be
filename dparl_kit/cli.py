"""`dparl`: the Python calls, for machines without Jupyter. Results go to standard output, and progress to error.

A command is a function: its docstring is its help, and its annotations give the words their types.
Whatever needs torch or pandas is imported on first use, so that `dparl --help` answers at once.
"""

import argparse
import inspect
import os
import sys
import typing
from collections.abc import Sequence
from typing import Any, Literal

import dparl_kit as dk
from dparl_kit.commands.galleries import gallery, search
from dparl_kit.commands.output import ReportFormat, TableFormat, print_json, print_report, print_run, print_table
from dparl_kit.commands.words import Command, call_with, split_words
from dparl_kit.config import Config
from dparl_kit.errors import UserError
from dparl_kit.parsing import as_list
from dparl_kit.storage import as_size, cache_root


def train(*, preset: str = "demo", **settings: Any) -> None:
    """Train, resume or reuse a run, and print its summary as JSON.

    dparl train [preset=demo] [data=FOLDER or MANIFEST] [SETTING=VALUE ...]

    docs/settings.md describes the presets and the settings.
    """
    print_run(dk.train(Config.from_preset(preset, **settings)))


def learn(run: str, data: str, **settings: Any) -> None:
    """Add a stage to a finished run from new images alone, and print the new run's summary as JSON.

    dparl learn RUN FOLDER [test=FOLDER] [epochs=N] [out=FOLDER] [device=NAME]
    """
    print_run(dk.learn(run, data, **settings))


def sweep(*, format: TableFormat = "json", **settings: list[str]) -> int:
    """Train every combination of the listed settings, and print a row for each run.

    dparl sweep [preset=demo] [SETTING=VALUE,VALUE,... ...] [format=json|csv]

    Commas separate a setting's values, as in rank=64,256 seed=0,1. So does giving its name again.
    They separate nothing in `out`, in a path that exists, or in a setting that is itself a list:
    ks=1,10 is one value, and ks=1,10 ks=1,100 are two.
    Finished runs are reused. If a run fails, the others go on, and the exit status is 1.
    """
    fixed: dict[str, Any] = {}
    grid: dict[str, Any] = {}
    for name, texts in settings.items():
        values = [value for text in texts for value in _sweep_values(name, text)]
        if len(values) == 1:
            fixed[name] = values[0]
        else:
            grid[name] = values
    rows = dk.sweep(Config.from_preset(**fixed), **grid)
    print_table(rows, format)
    return 1 if rows.error.notna().any() else 0


def _sweep_values(name: str, text: str) -> list[str]:
    is_list = typing.get_origin(Config.__annotations__.get(name)) is tuple
    is_path = name == "out" or os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111 (these never raise)
    if is_list or is_path or "," not in text:
        return [text]
    return [str(value) for value in as_list(text)] or [text]


def compare(
    *,
    methods: str | None = None,
    full: bool = False,
    seeds: str = "0,1,2",
    format: ReportFormat = "markdown",
    preset: str = "demo",
    **settings: Any,
) -> int:
    """Train the paper's methods and both bounds with each seed, and print their table.

    dparl compare [full=true | methods=NAME,...] [seeds=0,1,2] [format=markdown|csv] [preset=demo] [SETTING=VALUE ...]

    It takes five methods, or with full=true every system of the paper's Tables 1 and 4.
    Stop it at any time: the same command carries on. If a run fails, the others go on, and the exit status is 1.
    """
    study = dk.compare(Config.from_preset(preset, **settings), methods, seeds, full=full)
    print_report(study.table(against="DPaRL" if "DPaRL" in study.variants else None), format)
    return 0 if study.runs.finished.all() else 1


def table(folder: str = "runs", *, against: str | None = None, format: ReportFormat = "markdown") -> None:
    """Print one table of the runs in a folder, averaged over their seeds.

    dparl table [FOLDER] [against=VARIANT] [format=markdown|csv]

    Each row's difference from the row that `against` names, by default the first, has a paired 95% interval.
    """
    runs = dk.runs(folder)
    if not runs.finished.any():
        raise UserError(f"{folder} holds no finished run.")
    print_report(dk.Study(runs[runs.finished]).table(against=against), format)


def export(run: str, file: str, stage: int | None = None, weights: str | None = None) -> None:
    """Write a run's model as one ONNX file, with its preprocessing described beside it, and print both paths as JSON.

    dparl export RUN model.onnx [stage=N] [weights=FILE]
    """
    from dparl_kit.search.onnx_file import description_of

    path = dk.export(run, file, stage, weights=weights)
    print_json({"path": str(path), "description": str(description_of(path))})


def cache(action: Literal["size", "prune", "clear"] = "size") -> None:
    """Show the image cache's size, drop what has lost its source, or empty it.

    dparl cache [size | prune | clear]
    """
    from dparl_kit.data.cache import cache_limit, cache_size, clear_cache, prune_cache

    if action == "prune":
        prune_cache()
    elif action == "clear":
        clear_cache()
    print(f"{as_size(cache_size())} of images in {cache_root()}; the limit is {as_size(cache_limit())}")


def bench(*, format: ReportFormat = "markdown", **settings: Any) -> None:
    """Time the kit beside a plain timm and peft script, and print the table. It downloads nothing.

    dparl bench [only=PART,...] [method=NAME,...] [size=small,large] [format=csv] [preset=NAME] [SETTING=VALUE ...]

    Parts: training, embedding, scoring, startup.
    The default is preset=paper size=large on a GPU, and preset=demo size=small on a CPU.
    seconds=N times each figure for so long, and out=FOLDER also writes speed.csv there.
    """
    print_report(dk.speed_table(dk.bench(**settings)), format)


COMMANDS: list[Command] = [train, learn, sweep, compare, table, gallery, search, export, cache, bench]


def main(arguments: Sequence[str] | None = None) -> int:
    chosen = _parser().parse_args(arguments)
    try:
        return call_with(chosen.command, *split_words(chosen.words)) or 0
    except (UserError, OSError) as error:
        print(f"dparl: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("dparl: Stopped. What was finished is kept, and the same command carries on.", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dparl", description=dk.__doc__)
    parser.add_argument("--version", action="version", version=dk.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        text = inspect.getdoc(command) or ""
        subparser = subparsers.add_parser(
            command.__name__,
            help=text.partition("\n")[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.add_argument("words", nargs="*", metavar="VALUE or NAME=VALUE")
        subparser.set_defaults(command=command)
    return parser
