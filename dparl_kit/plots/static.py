"""Figures as pictures: in files, and beside the interactive output of a notebook, where GitHub shows them."""

import asyncio
import atexit
import base64
import html
import json
import os
import threading
from collections.abc import Callable, Coroutine
from functools import cache
from pathlib import Path
from typing import Any

import plotly.graph_objects as go

from dparl_kit.errors import UserError, require_one_of
from dparl_kit.storage import atomic

# Without this, plotly's toolbar has a button that uploads the figure and its data.
PLOTLY_CONFIG = {
    "showSendToCloud": False,
    "modeBarButtonsToRemove": ["sendChartToCloud", "lasso2d", "select2d"],
    "displaylogo": False,
    "responsive": True,
    "toImageButtonOptions": {"scale": 2},
}
WIDTH, HEIGHT = 900, 420  # of a picture whose figure states none
Renderer = Callable[[dict, dict], bytes]  # from a figure and the options to the file's content


class NoBrowser(UserError):
    """Plotly draws its pictures in Chrome, and there is none that starts."""


def show(figure: go.Figure) -> None:
    """Show a figure in a notebook, with a picture of it where Chrome is installed and `DPARL_STATIC` is not 0."""
    from IPython.display import display

    data, metadata = bundle(figure)
    display(data, metadata=metadata, raw=True)


def bundle(figure: go.Figure, picture: bool = True) -> tuple[dict[str, Any], dict[str, Any]]:
    """A figure's forms by MIME type, and their metadata."""
    data = {
        "application/vnd.plotly.v1+json": json.loads(figure.to_json()) | {"config": PLOTLY_CONFIG},
        "text/plain": f"[Figure: {html.unescape(figure.layout.title.text or 'untitled')}]",
    }
    if not picture or os.environ.get("DPARL_STATIC") == "0":
        return data, {}
    # Never PNG: JupyterLab would show that at its own size, cut off, until the pointer touches it. Beside a JPEG it
    # draws the figure itself, at the width of the cell.
    try:
        content = _render(figure, "jpeg", scale=1.25)
    except NoBrowser:
        return data, {}
    data["image/jpeg"] = base64.b64encode(content).decode()
    return data, {"image/jpeg": {"width": figure.layout.width or WIDTH}}


def save_figure(figure: go.Figure, path: str | os.PathLike[str]) -> None:
    """Write a figure as PNG, SVG or PDF, as the path's suffix says. It needs Chrome or Chromium."""
    path = Path(path).expanduser()
    require_one_of("kind of figure file", path.suffix.lower(), (".png", ".svg", ".pdf"))
    kind = path.suffix.lower()[1:]
    content = _render(figure, kind, scale=2 if kind == "png" else 1)
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def require_browser() -> Renderer:
    renderer = _browser()
    if renderer is None:
        raise NoBrowser(
            "Saving a figure needs Chrome or Chromium. Install one, or run `plotly_get_chrome`, and restart."
        )
    return renderer


def _render(figure: go.Figure, kind: str, scale: float) -> bytes:
    size = {"width": figure.layout.width or WIDTH, "height": figure.layout.height or HEIGHT}
    return require_browser()(json.loads(figure.to_json()), {"format": kind, "scale": scale, **size})


@cache
def _browser() -> Renderer | None:
    """One Chrome for the whole session, since it takes seconds to start; `None` if none does.

    Kaleido's own shared server waits for ever when Chrome does not start, so this has its own event loop.
    """
    from choreographer.errors import BrowserFailedError, ChromeNotFoundError
    from kaleido import Kaleido

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def wait[T](work: Coroutine[None, None, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    async def start() -> Kaleido:
        return await Kaleido(mathjax=False).__aenter__()  # MathJax would be fetched from the internet

    try:
        kaleido = wait(start())
    except (ChromeNotFoundError, BrowserFailedError, OSError):
        loop.call_soon_threadsafe(loop.stop)
        return None
    atexit.register(lambda: asyncio.run_coroutine_threadsafe(kaleido.close(), loop).result(10))
    return lambda figure, options: wait(kaleido.calc_fig(figure, opts=options))
