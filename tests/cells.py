"""Cells that run as a notebook's do. A test that uses them needs the fixture `in_a_notebook`."""

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


def with_cells(*cells):
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}))
    for cell in cells:
        shell.run_cell(cell).raise_error()
    return shell
