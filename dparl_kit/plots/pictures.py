"""Figures made of the images themselves: samples of a split, nearest neighbours, and attention."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import plotly.graph_objects as go
import torch

from dparl_kit.data.images import Source, UnreadableImage
from dparl_kit.data.split import Split
from dparl_kit.data.table import query_and_gallery
from dparl_kit.data.views import thumbnail
from dparl_kit.errors import UserError
from dparl_kit.metrics.neighbours import nearest
from dparl_kit.plots.theme import DIFFERENT, INK, MUTED, PAPER, SAME, plain, styled
from dparl_kit.results.run import Run
from dparl_kit.studies.distances import embed_classes
from dparl_kit.studies.labels import label

SIDE = 0.92  # of a picture, in a grid of unit cells
CELL = 80  # the pixels of a cell
CAPTIONED_ROW = 1.24  # the height of a row with a line of text above it
SMALL_TEXT = {"color": MUTED, "size": 12}
HEAT = (255, 214, 0)  # the colour of the strongest attention


class Sheet:
    """Pictures on a grid, with y counted downwards. Hovering over one shows its name."""

    def __init__(self) -> None:
        self.images: list[dict] = []
        self.shapes: list[dict] = []
        self.notes: list[dict] = []
        self.names: list[str] = []

    def picture(self, x: float, y: float, source: Source, name: str = "") -> None:
        try:
            picture = thumbnail(source)
        except UnreadableImage:
            picture = thumbnail(source, placeholder=True)
            name = f"{Path(str(source)).name} cannot be read"
            self.write(x, y, f"Unreadable:<br>{plain(_shorten(Path(str(source)).name, 12))}", font={"size": 11})
        where = {"x": x, "y": y, "xref": "x", "yref": "y", "xanchor": "center", "yanchor": "middle"}
        self.images.append({"source": picture.uri, "sizex": SIDE, "sizey": SIDE, "layer": "below", **where})
        self.names.append(plain(name))

    def mark(self, x: float, y: float, right: bool) -> None:
        """Frame a picture as a right or a wrong answer."""
        shade = SAME if right else DIFFERENT
        half = SIDE / 2
        corners = {"x0": x - half, "x1": x + half, "y0": y - half, "y1": y + half}
        self.shapes.append({"type": "rect", "line": {"color": shade, "width": 3}, **corners})
        badge = {"xanchor": "left", "yanchor": "top", "bgcolor": shade, "font": {"color": PAPER, "size": 12}}
        self.write(x - half, y - half, "✓" if right else "✗", **badge)

    def caption(self, x: float, y: float, text: str) -> None:
        """A line above the row that starts with the picture at this place."""
        self.write(x - SIDE / 2, y - 0.59, plain(_shorten(text, 56)), xanchor="left", font=SMALL_TEXT)

    def write(self, x: float, y: float, text: str, **style: object) -> None:
        self.notes.append({"x": x, "y": y, "text": text, "showarrow": False, "font": {"color": INK}, **style})

    def figure(self, title: str, subtitle: str, cell: float = CELL) -> go.Figure:
        x = [image["x"] for image in self.images]
        y = [image["y"] for image in self.images]
        hover = go.Scatter(
            x=x, y=y, text=self.names, mode="markers", marker={"opacity": 0, "size": 60}, hoverinfo="text"
        )
        figure = go.Figure(hover, {"images": self.images, "shapes": self.shapes, "annotations": self.notes})
        top = min(note["y"] for note in self.notes) - 0.25
        bottom = max(y) + 0.55
        figure.update_layout(
            xaxis={"range": [-0.55, max(x) + 0.55], "visible": False, "constrain": "domain"},
            yaxis={"range": [bottom, top], "scaleanchor": "x", "visible": False, "constrain": "domain"},
            height=round(100 + cell * (bottom - top)),
            margin={"l": 16, "r": 16, "t": 84, "b": 16},
        )
        return styled(figure, title, subtitle)


def plot_samples(split: Split, classes: int = 4, images: int = 5) -> go.Figure:
    """A row of images for each of a few training classes, from the first stage to the last, and a few held-out ones."""
    sheet = Sheet()
    for left, side, table in ((0, "Training", split.train), (images + 0.4, "Held out", split.test)):
        if table.empty:
            continue
        sheet.write(left - SIDE / 2, -0.93, f"<b>{side}</b>", xanchor="left")
        names = table.label.unique()
        evenly_spread = np.linspace(0, len(names) - 1, min(classes, len(names))).round().astype(int)
        for row, name in enumerate(names[evenly_spread]):
            rows = table[table.label == name]
            y = CAPTIONED_ROW * row
            sheet.caption(left, y, f"Stage {rows.stage.iloc[0]}: {name}" if "stage" in rows else name)
            for column, path in enumerate(rows.path.head(images)):
                sheet.picture(left + column, y, path, name)
    return sheet.figure("A few of the classes", "Each row is one class")


def plot_neighbours(run: Run, queries: int = 5, k: int = 4, seed: int = 0) -> go.Figure:
    """Queries drawn at random, with their nearest images before and after training, marked right or wrong."""
    classes = "unseen" if len(run.split.test) else "seen"
    table, before = embed_classes(run, 0, classes)
    _, after = embed_classes(run, None, classes)
    all_queries, gallery = query_and_gallery(table)
    if gallery is None:
        gallery = all_queries
    chosen = np.random.default_rng(seed).permutation(all_queries)[:queries]

    sheet = Sheet()
    sheet.write(0, -0.7, "<b>Query</b>")
    for y, query in enumerate(chosen):
        sheet.picture(0, y, table.path[query], table.label[query])
    sides = [(1.35, label("zero_shot"), before), (k + 1.7, f"After {label(run.config.name)}", after)]
    for left, title, embeddings in sides:
        sheet.write(left + (k - 1) / 2, -0.7, f"<b>{plain(title)}</b>, nearest first")
        _, ranked = nearest(embeddings[chosen], embeddings[gallery], k + 1)
        for y, (query, found) in enumerate(zip(chosen, gallery[ranked.numpy()], strict=True)):
            others = found[found != query]
            for column, other in enumerate(others[:k]):
                sheet.picture(left + column, y, table.path[other], table.label[other])
                sheet.mark(left + column, y, right=table.label[other] == table.label[query])
    among = f"{len(gallery):,} {'held-out' if classes == 'unseen' else 'training'} images"
    subtitle = f"Random queries, searched among {among}; ✓ is the query's class"
    return sheet.figure("Nearest neighbours, before and after training", subtitle)


def plot_attention(
    pixels: torch.Tensor, maps: Mapping[str, torch.Tensor], title: str = "Where the model looks"
) -> go.Figure:
    """The pictures, (images, 3, height, width) from 0 to 1, and under them a row for each (images, grid, grid) map."""
    pixels = pixels.detach().float().cpu()
    if pixels.ndim != 4 or any(heat.ndim != 3 or len(heat) != len(pixels) for heat in maps.values()):
        raise UserError("Give pixels as (images, 3, height, width), and each map as (images, grid, grid).")
    rows = {"Image": pixels} | {name: _overlay(pixels, heat) for name, heat in maps.items()}
    sheet = Sheet()
    for row, (name, pictures) in enumerate(rows.items()):
        sheet.caption(0, CAPTIONED_ROW * row, name)
        for column, picture in enumerate(pictures.clamp(0, 1)):
            sheet.picture(column, CAPTIONED_ROW * row, picture, name)
    return sheet.figure(title, "Brighter is more; each map is scaled to its own peak", cell=min(120, 800 / len(pixels)))


def _overlay(pixels: torch.Tensor, maps: torch.Tensor) -> torch.Tensor:
    """The pictures in dim grey, and lit where the maps are high."""
    heat = maps.detach().float().cpu().unsqueeze(1)
    heat = heat / heat.amax(dim=(2, 3), keepdim=True).clamp(min=1e-12)
    heat = torch.nn.functional.interpolate(heat, pixels.shape[2:], mode="bilinear")
    grey = 0.6 * pixels.mean(dim=1, keepdim=True)
    light = torch.tensor(HEAT).view(1, 3, 1, 1) / 255
    return torch.lerp(grey, light, 0.8 * heat)


def _shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"
