"""Telling whoever watches how a run is going."""

import dataclasses
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd
from torch import Tensor, nn
from tqdm import tqdm


@dataclass(frozen=True)
class Progress:
    """One report. A watcher that raises an exception stops the run, which keeps its finished stages."""

    task: str = ""  # such as "reading images" or "stage 3/10"
    done: int = 0  # of `total`, in units of about equal time; both start anew once the images are read
    total: int = 0
    seconds_left: float | None = None
    message: str | None = None  # a line to keep; only in the report that brings it
    metrics: pd.DataFrame | None = None  # the stages scored so far; only in the report that brings a new one

    # Only in the report that follows a training step:
    step: int | None = None  # from 1, through all the stages
    stage: int | None = None
    epoch: int | None = None  # from 1 in each stage
    lr: float | None = None
    images: int | None = None  # in the batch
    network: nn.Module | None = field(default=None, repr=False)  # as it is after the step, with its gradients
    loss_on_device: Tensor | None = field(default=None, repr=False)

    @property
    def loss(self) -> float | None:
        """The step's own. Reading it makes the host wait for a GPU."""
        return None if self.loss_on_device is None else float(self.loss_on_device)


Watcher = Callable[[Progress], None]


class Reporter:
    """Passes reports to a watcher: a function, `True` for a bar, or `False` for none."""

    def __init__(self, watcher: Watcher | bool) -> None:
        from dparl_kit.training.notebook_bar import NotebookLog, in_notebook

        if watcher is True:
            watcher = NotebookLog() if in_notebook() else TerminalBar()
        self.watcher = watcher or (lambda report: None)
        self.begin("", 0)

    def begin(self, task: str, total: int) -> None:
        self.state = Progress(task, 0, total)
        self.started = time.monotonic()

    def advance(self, work: int = 0, task: str | None = None) -> None:
        self._move(work, task)
        self.watcher(self.state)

    def step(self, work: int, step: Progress) -> None:
        self._move(work)
        where = {name: getattr(self.state, name) for name in ("task", "done", "total", "seconds_left")}
        self.watcher(dataclasses.replace(step, **where))

    def say(self, message: str, metrics: pd.DataFrame | None = None) -> None:
        self.watcher(dataclasses.replace(self.state, message=message, metrics=metrics))

    def close(self) -> None:
        if close := getattr(self.watcher, "close_bar", None):
            close()

    def _move(self, work: int, task: str | None = None) -> None:
        total = self.state.total
        done = min(self.state.done + work, total)
        seconds_left = (time.monotonic() - self.started) * (total - done) / done if done else None
        self.state = Progress(task or self.state.task, done, total, seconds_left)


class TerminalBar:
    """A watcher that writes to standard error."""

    def __init__(self) -> None:
        self.bar: tqdm | None = None

    def __call__(self, report: Progress) -> None:
        if report.message:
            tqdm.write(report.message, file=sys.stderr)
            return
        if self.bar is None or report.total != self.bar.total or report.done < self.bar.n:
            self.close_bar()
            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left{postfix}"
            pause = 0.5 if sys.stderr.isatty() else 20  # a log file needs few lines
            self.bar = tqdm(
                desc=report.task, total=report.total, bar_format=layout, smoothing=0, mininterval=pause, leave=False
            )
        self.bar.set_description_str(report.task, refresh=False)
        if self.bar.update(report.done - self.bar.n) and report.step:  # only when it is redrawn is the loss read
            self.bar.set_postfix_str(f"loss {report.loss:.2f}")

    def close_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None
