"""DPaRL's dynamic prompts: a queue of stage tokens for the generator, and a low-rank mapping of its CLS vector."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dparl_kit.config import Config
from dparl_kit.data.batches import draws
from dparl_kit.model.prompts import PromptSource, Stack


def queue_history(config: Config, stages: int) -> list[list[int]]:
    """For each stage from 0, the stages whose tokens are in the queue, oldest first."""
    history: list[list[int]] = [[]]
    for stage in range(1, stages + 1):
        queue = list(history[-1])
        if 0 < config.queue_size == len(queue):
            anywhere = int(draws("queue", config.seed, stage).integers(len(queue)))
            del queue[{"fifo": 0, "filo": -1, "random": anywhere}[config.queue_order]]
        history.append([*queue, stage] if config.queue_size else [])
    return history


class DynamicPrompts(PromptSource):
    def __init__(self, config: Config, width: int, query_widths: Sequence[int]) -> None:
        super().__init__(config, width, query_widths)
        self.query_dropout = config.dropout
        self.shape = (config.prompt_blocks, config.prompt_length, width)
        self.queues: Any = nn.ModuleList(Stack(size) for size in query_widths if config.queue_size)
        self.down = nn.Linear(self.query_width, config.rank, bias=False)
        self.up = nn.Linear(config.rank, config.prompt_blocks * config.prompt_length * width, bias=False)
        self.norm = nn.LayerNorm(width)
        # With the usual gain of 1, random prefixes swamp the pretrained keys and values.
        nn.init.constant_(self.norm.weight, config.gain)

    def start_stage(self, stage: int) -> None:
        before, after = queue_history(self.config, stage)[-2:]
        for queue in self.queues:
            queue.push(0.02 * torch.randn(1, queue.frozen.shape[1]), keep=[before.index(kept) for kept in after[:-1]])

    def stage_tokens(self) -> list[Tensor] | None:
        return [queue() for queue in self.queues] or None

    def forward(self, query: Tensor) -> Tensor:
        """Eq. 1. The query arrives with its dropout applied."""
        return self.norm(self.up(self.down(query)).unflatten(1, self.shape))
