"""Figures of a study, with the paper's quoted figures in a panel of their own."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from dparl_kit.plots.theme import (
    GRID,
    INK,
    LEGEND_BELOW,
    MUTED,
    SPARE_COLOURS,
    SPARE_MARKERS,
    colour,
    marker,
    plain,
    stage_ticks,
    styled,
    tint,
)
from dparl_kit.results.run import Run
from dparl_kit.studies.labels import SCORES
from dparl_kit.studies.study import COLUMNS, PRETRAINED, Study

BOUNDS = {"zero_shot": "dash", "joint": "dot"}  # these have one score for all stages
MAIN = ("whitened", "er", "lwf", "l2p", "dualprompt", "coda", "lora", "dpg", "dparl", *BOUNDS)
PAPER_MARKERS = ({"color": MUTED, "symbol": "circle-open"}, {"color": INK, "symbol": "x-thin-open"})
PRETRAINED_LINE = {"color": colour("zero_shot"), "dash": "dash", "width": 1.2}
ERROR_BAR = {"thickness": 1.3, "width": 4}
CAPTION_WIDTH = 120  # characters that fit a notebook's cell


def plot_study(study: Study, ranked: bool = False) -> go.Figure:
    """Each variant's two main scores, in rows or along the study's `x`. `ranked` puts the best row at the top."""
    paper = study.paper.drop(columns="forgetting", errors="ignore")
    if study.x is None:
        paper = paper.reindex(list(study.variants)).dropna(axis="columns", how="all")
    titles = ["<b>Measured here</b>", "<b>Measured here</b>"]
    if not paper.empty:
        titles.append("<b>The paper</b> (other data)")

    if study.x is None:
        figure = make_subplots(1, len(titles), shared_yaxes=True, horizontal_spacing=0.035, subplot_titles=titles)
    else:
        figure = make_subplots(1, len(titles), horizontal_spacing=0.1, subplot_titles=titles)
    figure.update_annotations(font={"size": 12, "color": MUTED}, yshift=6)
    if study.x is None:
        _draw_rows(figure, study, paper, ranked)
    else:
        _draw_curves(figure, study, paper, study.x)
    figure.update_layout(legend=LEGEND_BELOW)
    return _with_caption(figure, study.title, study, top=112)


def _draw_rows(figure: go.Figure, study: Study, paper: pd.DataFrame, ranked: bool) -> None:
    labels = list(study.variants)
    if ranked:
        labels = list(study.over_seeds(study.columns[0])["mean"].sort_values(ascending=False, kind="stable").index)
    for panel, column in enumerate(study.columns[:2], 1):
        _draw_stems(figure, study, labels, column, panel)

    for (name, values), style in zip(paper.reindex(labels).items(), itertools.cycle(PAPER_MARKERS)):
        figure.add_scatter(
            x=values.tolist(),
            y=list(range(len(labels))),
            name=plain(f"Paper: {name}"),
            mode="markers+text",
            texttemplate=" %{x:.2f}",
            textposition="middle right",
            textfont={"color": MUTED, "size": 12},
            marker=style | {"size": 9, "line": {"width": 1.5}},
            showlegend=len(paper.columns) > 1,
            hovertemplate="%{x:.2f}",
            row=1,
            col=3,
        )
    if not paper.empty:
        figure.update_xaxes(title_text=_score_title(study), range=_room_for_numbers(paper.stack()), row=1, col=3)

    wrapped = [textwrap.wrap(name, 36) for name in labels]
    figure.update_yaxes(
        tickvals=list(range(len(labels))),
        ticktext=["<br>".join(map(plain, lines)) for lines in wrapped],
        range=[len(labels) - 0.4, -0.6],
        showgrid=False,
        tickfont_color=INK,
    )
    figure.update_xaxes(showgrid=True, gridcolor=GRID)
    row_height = 13 + 17 * max(map(len, wrapped))
    figure.update_layout(height=220 + row_height * len(labels), margin_b=84)


def _draw_stems(figure: go.Figure, study: Study, labels: list[str], column: str, panel: int) -> None:
    """A mark for each variant's score, on a stem that starts at its pretrained backbone's."""
    scores = study.over_seeds(column).fillna({"deviation": 0}).assign(start=study.pretrained(column)).reindex(labels)
    axis = _room_for_numbers(
        pd.concat([scores["mean"] - scores.deviation, scores["mean"] + scores.deviation, scores.start])
    )
    figure.update_xaxes(title_text=f"{COLUMNS[column].title} (%)", range=axis, row=1, col=panel)
    if scores.start.notna().any():
        starts = scores.start.reset_index(drop=True).dropna()
        figure.add_scatter(
            x=starts.repeat(2).tolist(),
            y=[y + side for y in starts.index for side in (-0.5, 0.5)],
            name=PRETRAINED,
            mode="lines",
            line=PRETRAINED_LINE,
            showlegend=panel == 1,
            row=1,
            col=panel,
        )

    for y, (name, mean, deviation, start) in enumerate(scores.itertuples()):
        note = {"y": y, "showarrow": False, "font_size": 12, "bgcolor": "rgba(255,255,255,0.8)", "row": 1, "col": panel}
        if pd.isna(mean):
            word = "no score" if study.run(name) else "failed"
            figure.add_annotation(x=sum(axis) / 2, text=f"<i>{word}</i>", **note)
            continue
        system = study.variants[name].config.name
        stem = {"color": tint(colour(system), 0.22), "width": 9}
        figure.add_scatter(
            x=[start, mean], y=[y, y], mode="lines", line=stem, showlegend=False, hoverinfo="skip", row=1, col=panel
        )
        figure.add_scatter(
            x=[mean],
            y=[y],
            name=plain(name),
            mode="markers",
            marker={"color": colour(system), "symbol": marker(system), "size": 11},
            error_x={"array": [deviation], "visible": deviation > 0, **ERROR_BAR},
            showlegend=False,
            hovertemplate="%{x:.2f}",
            row=1,
            col=panel,
        )
        figure.add_annotation(x=mean + deviation, text=f"{mean:.1f}", xanchor="left", xshift=8, **note)


def _room_for_numbers(values: pd.Series) -> list[float]:
    """An axis's range, with space for a number to the right of each mark."""
    if values.isna().all():
        return [0, 100]
    span = max(values.max() - values.min(), 1)
    return [values.min() - 0.1 * span, values.max() + 0.45 * span]


def _draw_curves(figure: go.Figure, study: Study, paper: pd.DataFrame, setting: str) -> None:
    variants = study.variants.values()
    x = [getattr(variant.config, setting) for variant in variants]
    styles = _curve_styles({variant.series: variant.config.name for variant in variants})
    for panel, column in enumerate(study.columns[:2], 1):
        scores = study.over_seeds(column).assign(x=x, start=study.pretrained(column))
        drawn_starts: list[list[float]] = []
        for series, rows in scores.groupby(pd.Index(variant.series for variant in variants), sort=False):
            figure.add_scatter(
                x=rows.x.tolist(),
                y=rows["mean"].tolist(),
                error_y={"array": rows.deviation.tolist(), **ERROR_BAR},
                hovertemplate="%{x}: %{y:.2f}",
                showlegend=panel == 1,
                row=1,
                col=panel,
                **styles[series],
            )
            starts = rows.start.round(2).tolist()
            if rows.start.notna().any() and starts not in drawn_starts:
                figure.add_scatter(
                    x=rows.x.tolist(),
                    y=starts,
                    name=PRETRAINED,
                    mode="lines" if len(rows) > 1 else "markers",
                    line=PRETRAINED_LINE,
                    showlegend=panel == 1 and not drawn_starts,
                    row=1,
                    col=panel,
                )
                drawn_starts.append(starts)
        figure.update_xaxes(tickvals=sorted(set(x)), row=1, col=panel)
        figure.update_yaxes(title_text=f"{COLUMNS[column].title} (%)", row=1, col=panel)

    for (name, values), style in zip(paper.items(), itertools.cycle(PAPER_MARKERS)):
        figure.add_scatter(
            x=values.index.tolist(),
            y=values.tolist(),
            name=plain(f"Paper: {name}"),
            marker=style | {"size": 8},
            line={"color": style["color"], "width": 1.2},
            row=1,
            col=3,
        )
        figure.update_xaxes(tickvals=values.index.tolist(), row=1, col=3)
        figure.update_yaxes(title_text=_score_title(study), row=1, col=3)
    figure.update_xaxes(type="log" if min(x) > 0 else "linear", title_text=setting, tickfont_size=11)
    figure.update_layout(height=440, margin_b=96)


def plot_stages(study: Study, systems: Sequence[str] | None = None) -> go.Figure:
    """The paper's Figure A: each variant's score after each stage, in a band of one deviation over the seeds.

    `systems` names those to draw. By default it draws all or, where that would be a tangle, the main ones.
    """
    system_of = {name: variant.config.name for name, variant in study.variants.items()}
    if not systems and len(set(system_of.values())) > len(MAIN):
        systems = MAIN
    score = study.columns[0].removeprefix("mean_")
    curves = {}
    for name, paths in study.finished.groupby("variant", sort=False).path:
        metrics = pd.concat(Run(path).metrics for path in paths)
        if score in metrics and (not systems or system_of[name] in systems):
            curves[name] = metrics.dropna(subset=score).groupby("stage")[score].agg(["mean", "std"])

    stages = max((curve.index.max() for curve in curves.values()), default=1)
    styles = _curve_styles(system_of)
    figure = go.Figure()
    # The legend then reads in the order in which the curves end.
    for name in sorted(curves, key=lambda name: curves[name]["mean"].iloc[-1], reverse=True):
        x = curves[name].index.tolist()
        mean, deviation = curves[name]["mean"], curves[name]["std"]
        shade = styles[name]["line"]["color"]
        if system_of[name] in BOUNDS:
            line = {"color": shade, "dash": BOUNDS[system_of[name]], "width": 1.5}
            figure.add_scatter(x=[0, stages], y=[mean.iloc[-1]] * 2, name=plain(name), mode="lines", line=line)
            continue
        if deviation.notna().all():
            figure.add_scatter(
                x=[*x, *reversed(x)],
                y=[*(mean + deviation), *reversed((mean - deviation).tolist())],
                mode="none",
                fill="toself",
                fillcolor=tint(shade, 0.13),
                legendgroup=name,
                showlegend=False,
                hoverinfo="skip",
            )
        figure.add_scatter(x=x, y=mean.tolist(), hovertemplate="%{y:.1f}", **styles[name])
    figure.update_layout(
        height=max(460, 170 + 21 * len(curves)),
        xaxis={"title": "Stage", **stage_ticks(stages)},
        yaxis={"title": _score_title(study)},
        legend_tracegroupgap=2,
    )
    return _with_caption(figure, f"{SCORES[score]} after each stage", study, top=88)


def _curve_styles(system_of: Mapping[str, str]) -> dict[str, dict]:
    """For each label, its system's colour and marker; where another label has that colour too, a spare one."""
    shades = [colour(system) for system in system_of.values()]
    unused = [shade for shade in SPARE_COLOURS if shades.count(shade) != 1]
    spares = zip(itertools.cycle(unused or SPARE_COLOURS), itertools.cycle(SPARE_MARKERS))
    styles = {}
    for (name, system), own in zip(system_of.items(), shades, strict=True):
        shade, symbol = (own, marker(system)) if shades.count(own) == 1 else next(spares)
        styles[name] = {
            "name": plain(name),
            "legendgroup": name,
            "mode": "lines+markers",
            "line": {"color": shade, "width": 2},
            "marker": {"symbol": symbol, "size": 8},
        }
    return styles


def _score_title(study: Study) -> str:
    return f"{SCORES[study.columns[0].removeprefix('mean_')]} (%)"


def _with_caption(figure: go.Figure, title: str, study: Study, top: int) -> go.Figure:
    """Style a figure, with the study's caption on as many lines as it needs above a top margin of `top`."""
    spread = " · ± one standard deviation" if study.runs.seed.nunique() > 1 else ""
    lines = textwrap.wrap(study.caption + spread, CAPTION_WIDTH)
    extra = 17 * (len(lines) - 1)
    figure.update_layout(
        title_subtitle_text="<br>".join(map(plain, lines)), margin_t=top + extra, height=figure.layout.height + extra
    )
    return styled(figure, title)
