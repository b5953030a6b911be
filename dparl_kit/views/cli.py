"""`dparl`: the Python calls, for machines without Jupyter. Results go to standard output, and progress to error."""

import argparse
import inspect
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import dparl_kit as dk
from dparl_kit.config import require_one_of
from dparl_kit.errors import UserError
from dparl_kit.storage import as_size, cache_root
from dparl_kit.views.finder_commands import export, gallery, search


def train(**settings: Any) -> None:
    """Train, resume or reuse a run, and print its summary as JSON.

    dparl train [preset=demo] [data=FOLDER or MANIFEST] [SETTING=VALUE ...]

    Presets: demo, paper, recommended. docs/settings.md describes the settings.
    """
    config = dk.Config.from_preset(**settings)
    _print_summary(dk.train(config))


def learn(run: str, data: str, **settings: Any) -> None:
    """Add a stage to a finished run from new images alone, and print the new run's summary as JSON.

    dparl learn RUN FOLDER [test=FOLDER] [epochs=N] [out=FOLDER] [device=NAME]
    """
    _print_summary(dk.learn(run, data, **settings))


def cache(action: str = "size") -> None:
    """Show the image cache's size, drop what has lost its source, or empty it.

    dparl cache [size | prune | clear]
    """
    from dparl_kit.data import cache

    require_one_of("action", action, ("size", "prune", "clear"))
    if action == "prune":
        cache.prune_cache()
    elif action == "clear":
        cache.clear_cache()
    print(f"{as_size(cache.cache_size())} of images in {cache_root()}")


def bench(format: str = "markdown", **settings: Any) -> None:
    """Time the tuned path against the plain float32 one, and print the table. It downloads nothing.

    dparl bench [size=small,large] [only=PART,...] [method=NAME,...] [format=csv] [preset=NAME] [SETTING=VALUE ...]

    Parts: training, embedding, loading, scoring, histograms, search, stages, startup.
    The default is preset=paper size=large on a GPU, and preset=demo size=small on a CPU.
    seconds=N times each case for so long; minutes=7 starts no case after so long.
    out=FOLDER saves the result and reuses it; again=true measures anew.
    """
    require_one_of("format", format, ("markdown", "csv"))
    table = dk.speed_table(dk.bench(**settings))
    print(table.to_csv() if format == "csv" else table.to_markdown(), end="")


COMMANDS: list[Callable[..., None]] = [train, learn, gallery, search, export, cache, bench]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dparl", description=dk.__doc__)
    parser.add_argument("--version", action="version", version=dk.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        text = inspect.getdoc(command) or ""
        layout = argparse.RawDescriptionHelpFormatter
        entry = commands.add_parser(
            command.__name__, help=text.split("\n")[0], description=text, formatter_class=layout
        )
        entry.add_argument("words", nargs="*", metavar="VALUE or NAME=VALUE")
        entry.set_defaults(command=command)
    chosen = parser.parse_args(arguments)
    warnings.filterwarnings("ignore", message="Image size .* exceeds limit")  # the kit's own refusal follows it
    try:
        call = _bind(chosen.command, chosen.words)
        chosen.command(*call.args, **call.kwargs)
    except (UserError, OSError) as error:
        print(f"dparl: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("dparl: Stopped. What was finished is kept, and the same command carries on.", file=sys.stderr)
        return 130
    return 0


def _bind(command: Callable[..., None], words: list[str]) -> inspect.BoundArguments:
    values, named = [], {}
    for word in words:
        name, equals, value = word.partition("=")
        if equals and name.isidentifier():
            named[name] = value
        else:
            values.append(word)
    try:
        return inspect.signature(command).bind(*values, **named)
    except TypeError as error:
        raise UserError(f"{error}. Usage: {(inspect.getdoc(command) or '').splitlines()[2]}") from None


def _print_summary(run: Any) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(run.summary | {"path": str(run.path)}))
