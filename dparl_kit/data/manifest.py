"""Reading a manifest: a CSV file of `path` and `label`, and optionally `split` and `stage`."""

import csv
import io
import os
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import pandas as pd

from dparl_kit.errors import UserError, listing

COLUMNS = ("path", "label", "split", "stage")
SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "query": "query",
    "gallery": "gallery",
}
WHOLE_NUMBER = r"[0-9]{1,9}(\.0{1,2})?"  # pandas writes 2.0 in a column that has blanks
HEADER_WITHIN = 20  # lines; spreadsheets put titles and notes above the header


def read_manifest(manifest: Path) -> pd.DataFrame:
    """The manifest's rows in order, with absolute paths. Whether the files exist is not checked here."""
    table = _read_cells(manifest)  # indexed by line number, for messages
    if table.empty:
        raise UserError(f"{manifest} lists no images.")
    _refuse(manifest, "has rows without a path", table.label[table.path == ""])
    _refuse(manifest, "has rows without a label", table.path[table.label == ""])
    table["label"] = table.label.str.normalize("NFC")  # macOS may spell é as two characters; it is one class
    if "split" in table:
        splits = table.split.str.lower().map(SPLITS)
        _refuse(manifest, "has splits other than train, val, test, query and gallery", table.split[splits.isna()])
        table["split"] = splits
    if "stage" in table:
        cells = table.pop("stage")
        cells = cells[table.split == "train"] if "split" in table else cells
        if (cells != "").any():
            stages = cells.map({cell: int(float(cell)) for cell in cells.unique() if re.fullmatch(WHOLE_NUMBER, cell)})
            _refuse(manifest, "has training rows whose stage is not a whole number from 0 up", cells[stages.isna()])
            table["stage"] = stages.astype("Int64")

    folder, target = str(manifest.parent), str(manifest.parent.resolve())
    table["path"] = [_locate(folder, target, path) for path in table.path.tolist()]
    repeated = table[table.path.duplicated(keep=False)].drop_duplicates()
    labels = repeated.drop_duplicates(["path", "label"])
    labels = labels[labels.path.duplicated(keep=False)].sort_values("path", kind="stable")
    _refuse(manifest, "gives one file several labels", labels.path + " as " + labels.label)
    return (table.drop_duplicates() if len(repeated) else table).reset_index(drop=True)


def _locate(folder: str, target: str, path: str) -> str:
    # Plain strings: pathlib would take several seconds over half a million rows.
    path = path.replace("\\", "/")
    if path.startswith("../"):  # a linked folder's parent is its target's
        folder = target
    return os.path.normpath(path if os.path.isabs(path) else f"{folder.rstrip('/')}/{path}")  # noqa: PTH117


def _read_cells(manifest: Path) -> pd.DataFrame:
    """The known columns as stripped text. The csv module guesses no types, and knows each row's line."""
    try:
        text = io.StringIO(manifest.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError(f"{manifest} is not a CSV file in UTF-8. In a spreadsheet, save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise UserError(f"Cannot read {manifest}: {error.strerror}.") from error
    if "\0" in text.getvalue():
        raise UserError(f"{manifest} is damaged, or not in UTF-8: it holds NUL bytes. Save it again as 'CSV UTF-8'.")

    lines: list[int] = []
    line = 0
    try:
        start, delimiter, header = _find_header(manifest, text)
        columns: dict[str, list[str]] = {name: [] for name in COLUMNS if name in header}
        wanted = [(header.index(name), cells) for name, cells in columns.items()]
        # Strict, or an unclosed quote would swallow the rest of the file.
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
        line, width = start, len(header)
        for row in reader:
            first, line = line + 1, start + reader.line_num
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise UserError(
                        f"{manifest}, line {first}, has more cells than the header's {width}. "
                        f"Put double quotes around a path or label that contains {delimiter!r}."
                    )
                row += [""] * width
            if line > first and any("\n" in row[at].strip() for at, _ in wanted):
                raise UserError(f"{manifest}, line {first}, has a line break in a cell. Is a closing quote missing?")
            lines.append(first)
            for at, cells in wanted:
                cells.append(row[at].strip())
    except csv.Error as error:
        raise UserError(f"{manifest}, line {line + 1}, is not CSV: {error}. Is a closing quote missing?") from error
    table = pd.DataFrame(columns, index=lines, dtype=str)
    return table[(table != "").any(axis=1)]


def _find_header(manifest: Path, text: Iterable[str]) -> tuple[int, str, list[str]]:
    """Read up to the line that names the columns; return its number, its delimiter and the names."""
    for number, line in enumerate(islice(text, HEADER_WITHIN), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            if "path" in names and "label" in names:
                if twice := [name for name in COLUMNS if names.count(name) > 1]:
                    raise UserError(f"{manifest}, line {number}, has more than one column named {twice[0]!r}.")
                return number, delimiter, names
    raise UserError(
        f"{manifest} has no header with the columns 'path' and 'label' in its first {HEADER_WITHIN} lines. "
        "A manifest is a CSV file that starts like this: path,label"
    )


def _refuse(manifest: Path, problem: str, cells: pd.Series) -> None:
    if len(cells):
        raise UserError(f"{manifest} {problem}:\n" + listing(f"line {line}: {cell!r}" for line, cell in cells.items()))
