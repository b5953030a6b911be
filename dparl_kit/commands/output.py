"""What the commands print."""

import csv
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import dparl_kit as dk

if TYPE_CHECKING:
    import pandas as pd

TableFormat = Literal["json", "csv"]
ReportFormat = Literal["markdown", "csv"]


def print_run(run: "dk.Run") -> None:
    print_json(run.summary | {"path": str(run.path)})


def print_gallery(gallery: "dk.Gallery", file: str) -> None:
    print(gallery, file=sys.stderr)
    path = Path(file).expanduser().absolute()
    print_json({"images": len(gallery), "threshold": gallery.threshold, "recall": gallery.recall, "path": str(path)})


def print_table(table: "pd.DataFrame", format: TableFormat) -> None:
    from dparl_kit.studies.tables import no_formula

    if format == "csv":
        _print(table.map(no_formula).to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"))
    else:
        for row in table.astype(object).where(table.notna(), None).to_dict("records"):
            print_json(row)


def print_report(table: "dk.Table", format: ReportFormat) -> None:
    _print(table.to_csv() if format == "csv" else table.to_markdown())


def print_json(facts: Mapping[str, Any]) -> None:
    _print(json.dumps(facts) + "\n")


def _print(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":  # under torchrun, every process has the same result
        sys.stdout.write(text)
