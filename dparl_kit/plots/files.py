"""A notebook's figures and tables, written to a folder in one call."""

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from dparl_kit.errors import require_one_of
from dparl_kit.parsing import as_list
from dparl_kit.plots.static import require_browser, save_figure
from dparl_kit.studies.tables import Table, save_table

FIGURE_FORMATS = ("png", "svg", "pdf")
TABLE_FORMATS = ("csv", "md", "tex")
type Result = go.Figure | Table | pd.DataFrame


def check_formats(folder: str | os.PathLike[str] | None, formats: str | Iterable[str]) -> None:
    """Refuse now what `save_all` would refuse after the training. With no `folder`, only the names are checked."""
    for kind in as_list(formats):
        require_one_of("format", kind, FIGURE_FORMATS + TABLE_FORMATS)
    if folder and set(as_list(formats)) & set(FIGURE_FORMATS):
        require_browser()


def save_all(
    folder: str | os.PathLike[str], formats: str | Iterable[str], **results: Result | tuple[Result, ...]
) -> list[str]:
    """Write each figure or table, or each of a tuple, under its keyword's name in those `formats` that suit it."""
    check_formats(folder, formats)
    files = []
    for name, result in results.items():
        for part in result if isinstance(result, tuple) else [result]:
            for kind in as_list(formats):
                path = Path(folder) / f"{name}.{kind}"
                if isinstance(part, go.Figure) and kind in FIGURE_FORMATS:
                    save_figure(part, path)
                    files.append(path.name)
                elif not isinstance(part, go.Figure) and kind in TABLE_FORMATS:
                    save_table(part, path)
                    files.append(path.name)
    return files
