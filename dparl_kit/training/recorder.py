"""What stands beside the stage loop: it checks, saves and scores each stage, and reports each step."""

import math
import time

import pandas as pd
import torch
from torch import Tensor

from dparl_kit.data.batches import Batch
from dparl_kit.model.network import Network
from dparl_kit.model.size import learned_numbers
from dparl_kit.results.checkpoints import Checkpoint, write_checkpoint
from dparl_kit.results.run import STEP_COLUMNS, STEPS, Run, write_table
from dparl_kit.results.summary import SCORE_NAMES
from dparl_kit.storage import write_text
from dparl_kit.training.guards import frozen_checksum, require_finite, require_sound, require_still_frozen
from dparl_kit.training.processes import ProcessGroup
from dparl_kit.training.progress import Progress, Reporter
from dparl_kit.training.scoring import Scorer
from dparl_kit.training.stage import Stage

STEP_COST = 3  # training on an image takes about as long as embedding three
STEPS_PER_READ = 20  # reading a loss makes the host wait for a GPU, so there they are read in groups


class Recorder:
    def __init__(self, run: Run, network: Network, scorer: Scorer, group: ProcessGroup, report: Reporter) -> None:
        self.run = run
        self.scorer = scorer
        self.group = group
        self.report = report
        self.frozen = frozen_checksum(network)
        steps = run.steps
        self.earlier_steps = steps[steps.stage <= run.last_stage]

    def begin_stage(self, network: Network, stage: Stage) -> None:
        self.started = time.perf_counter()
        self.stage = stage
        self.steps: list[dict[str, float]] = []
        self.unread_losses: list[Tensor] = []
        self.report.advance(task=f"stage {stage.number}/{self.run.stages}")

    def end_step(self, network: Network, batch: Batch, loss: Tensor, lr: float) -> None:
        step = len(self.earlier_steps) + len(self.steps) + 1
        self.steps.append({"step": step, "stage": network.stage, "epoch": batch.epoch, "lr": lr})
        self.unread_losses.append(loss)
        if loss.is_cpu or len(self.unread_losses) == STEPS_PER_READ:
            self._read_losses()
        report = Progress(
            step=step,
            stage=network.stage,
            epoch=batch.epoch,
            lr=lr,
            images=len(batch) // batch.views,
            network=network,
            loss_on_device=loss,
        )
        self.report.step(self._work_of_step(), report)

    def end_stage(self, network: Network, stage: Stage, retention_state: dict[str, Tensor]) -> None:
        self._read_losses()
        require_still_frozen(network, self.frozen)
        require_sound(network, stage)
        last_epoch = [step["loss"] for step in self.steps if step["epoch"] == network.config.epochs]
        facts = {
            "classes": len(network.classes),
            "images": len(stage),
            "parameters": learned_numbers(network),
            "loss": sum(last_epoch) / len(last_epoch) if last_epoch else math.nan,
            "train_seconds": time.perf_counter() - self.started,
        }
        steps = pd.DataFrame(self.steps, columns=STEP_COLUMNS)
        self.earlier_steps = pd.concat([self.earlier_steps, steps]) if len(self.earlier_steps) else steps
        if self.group.is_main:
            write_text(self.run.path / STEPS, self.earlier_steps.to_csv(index=False))
            write_checkpoint(self.run, stage.number, Checkpoint(network.learned_state(), retention_state, facts))
        self.score(network, facts)

    def score(self, network: Network, facts: dict[str, float]) -> None:
        """Add the row of a stage that has its checkpoint."""
        started = time.perf_counter()
        means, by_class = self.scorer.score(network)
        row = {"stage": network.stage, **facts, **means}
        row["score_seconds"] = time.perf_counter() - started
        if not self.group.is_main:
            return
        if by_class is not None:
            write_table(self.run.class_scores_file(network.stage), by_class)
        if network.config.keep == "last":
            for stage in self.run.saved_stages:
                if stage < network.stage:
                    self.run.checkpoint(stage).unlink()
        scores = ", ".join(f"{name} {row[score]:.1f}" for score, name in SCORE_NAMES.items() if score in row)
        what = f"Stage {network.stage}/{self.run.stages}" if network.stage else "Pretrained backbone"
        self.report.say(f"{what}: {scores or 'not scored'}", self.run.add_row(row))

    def _work_of_step(self) -> int:
        """The stage's work, shared evenly among its steps."""
        work, done = STEP_COST * self.stage.config.epochs * len(self.stage), len(self.steps)
        return work * done // self.stage.steps - work * (done - 1) // self.stage.steps

    def _read_losses(self) -> None:
        first = len(self.steps) - len(self.unread_losses)
        losses = torch.stack(self.unread_losses).tolist() if self.unread_losses else []
        for index, loss in enumerate(losses, first):
            require_finite(loss, index + 1, self.stage.number)
            self.steps[index]["loss"] = loss
        self.unread_losses.clear()
