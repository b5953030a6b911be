"""The commands for a catalogue: `dparl gallery`, `dparl search` and `dparl export`."""

import csv
import json
import sys
from pathlib import Path
from typing import Any

import dparl_kit as dk
from dparl_kit.config import convert, require_one_of
from dparl_kit.errors import UserError

# For each action: what follows the gallery's name, the fewest and most words for that, and its own settings.
ACTIONS = {
    "build": ("RUN FOLDER...", 2, sys.maxsize, ("stage", "label", "approximate", "skip_unreadable")),
    "add": ("FOLDER or PHOTO...", 1, sys.maxsize, ("model", "label", "skip_unreadable")),
    "remove": ("FOLDER or PHOTO...", 1, sys.maxsize, ("model",)),
    "reembed": ("RUN", 1, 1, ("stage", "skip_unreadable")),
    "calibrate": ("[FOLDER]", 0, 1, ("model", "threshold")),
    "show": ("", 0, 0, ("model",)),
}
KINDS = {"stage": int, "approximate": bool, "skip_unreadable": bool, "threshold": float}


def gallery(action: str, file: str, *words: str, device: str = "auto", **settings: Any) -> None:
    """Build or change a gallery file, and print what it holds as JSON.

    dparl gallery build|add|remove|reembed|calibrate|show GALLERY [RUN] [FOLDER or PHOTO ...] [NAME=VALUE ...]

    build GALLERY RUN FOLDER...        [stage=N] [label=TEXT] [approximate=true] [skip_unreadable=true]
    add GALLERY FOLDER or PHOTO...     [label=TEXT] [skip_unreadable=true]
    remove GALLERY FOLDER or PHOTO...
    reembed GALLERY RUN                [stage=N] [skip_unreadable=true]
    calibrate GALLERY [FOLDER]         [threshold=0.6]
    show GALLERY

    device=NAME chooses the device, and model=RUN says where the gallery's own run has moved to.
    """
    from dparl_kit.data.table import as_path
    from dparl_kit.loop.gallery_file import locked, require_replaceable

    require_one_of("action", action, ACTIONS)
    usage, fewest, most, valid = ACTIONS[action]
    if not fewest <= len(words) <= most:
        raise UserError(f"Usage: dparl gallery {action} GALLERY {usage}")
    for name, value in settings.items():
        require_one_of(f"setting for {action}", name, (*valid, "device"))
        settings[name] = convert(name, value, KINDS.get(name, str))
    path, model, label = as_path(file), settings.pop("model", None), settings.pop("label", None)
    if action != "build" and not path.exists():
        raise UserError(f"{path} does not exist. `dparl gallery build` makes a gallery.")
    if action == "show":
        _print_gallery(dk.Gallery.load(path, model, device=device), path)
        return
    if action in ("build", "reembed"):
        require_replaceable(path)
        newer = dk.load(words[0], settings.pop("stage", None), device=device)
    with locked(path):  # from reading to saving, or two commands at once would lose one's changes
        if action == "build":
            result = dk.Gallery.build(newer, words[1:], label, **settings)
        else:
            result = dk.Gallery.load(path, model, device=device)
        if action == "add":
            result.add(words, label, **settings)
        elif action == "remove":
            result.remove(words)
        elif action == "reembed":
            result.reembed(newer, **settings)
        elif "threshold" in settings:
            result.threshold = settings["threshold"]
        elif action == "calibrate":
            result.calibrate(*words)
        result.save(path)
    _print_gallery(result, path)


def search(
    gallery: str,
    *photos: str,
    k: str = "5",
    format: str = "json",
    threshold: str | None = None,
    model: str | None = None,
    device: str = "auto",
) -> None:
    """Print the nearest images to each photo, as JSON lines or CSV.

    dparl search GALLERY PHOTO... [k=5] [format=json|csv] [threshold=0.6] [model=RUN] [device=NAME]

    A folder of photos stands for all of them. `dparl search RUN CATALOGUE PHOTO...` needs no gallery file, and embeds
    the catalogue's folder each time.
    """
    from dparl_kit.loop.sources import list_sources
    from dparl_kit.views.tables import no_formula

    require_one_of("format", format, ("json", "csv"))
    count, cut = convert("k", k, int), convert("threshold", threshold, float | None)
    is_run = Path(gallery).expanduser().is_dir()
    if len(photos) <= is_run:
        raise UserError("Give a photo to search with: dparl search GALLERY PHOTO..., or RUN CATALOGUE PHOTO...")
    queries = list_sources(photos[is_run:])[0].path
    if is_run:
        catalogue = dk.Gallery.build(dk.load(gallery, device=device), photos[0])
    else:
        catalogue = dk.Gallery.load(gallery, model, device=device)
    if cut is not None:
        catalogue.threshold = cut
    found = catalogue.search(queries, count).round({"similarity": 6})
    if format == "json":
        for row in found.to_dict("records"):
            print(json.dumps(row))
    else:
        found["label"] = found.label.map(no_formula)
        found.to_csv(sys.stdout, index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def export(run: str, file: str, stage: str | None = None, weights: str | None = None) -> None:
    """Write a run's model as one ONNX file, with its preprocessing described beside it, and print both paths as JSON.

    dparl export RUN model.onnx [stage=N] [weights=FILE]
    """
    from dparl_kit.loop.export import description_of

    path = dk.export(run, file, convert("stage", stage, int | None), weights=weights)
    print(json.dumps({"path": str(path), "description": str(description_of(path))}))


def _print_gallery(gallery: Any, path: Path) -> None:
    print(gallery, file=sys.stderr)
    facts = {"images": len(gallery), "threshold": gallery.threshold, "recall": gallery.recall}
    print(json.dumps(facts | {"path": str(path)}))
