"""DPaRL's dynamic prompts: a queue of stage tokens for the generator, and a low-rank mapping of its CLS vector."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from dparl_kit import rng
from dparl_kit.config import Config
from dparl_kit.model.prompts.source import PREFIX_SETTINGS, PROMPTS, QUERY_SETTINGS, Dropout, PromptSource, Stack

SETTINGS = ("rank", "queue_size", "queue_order", "prompt_length", "gain", "dropout")


def queue_history(config: Config, stages: int) -> list[list[int]]:
    """For each stage from 0, the stages whose tokens are in the queue, oldest first."""
    if config.queue_size == 0:
        return [[] for _ in range(stages + 1)]
    history: list[list[int]] = [[]]
    for stage in range(1, stages + 1):
        queue = list(history[-1])
        if len(queue) == config.queue_size:
            anywhere = int(rng.generator("queue", config.seed, stage).integers(len(queue)))
            evicted = {"fifo": 0, "filo": -1, "random": anywhere}[config.queue_order]
            del queue[evicted]
        history.append([*queue, stage])
    return history


@PROMPTS.provide("dynamic", reads=[*PREFIX_SETTINGS, *QUERY_SETTINGS, *SETTINGS])
class DynamicPrompts(PromptSource):
    def __init__(self, config: Config, width: int, query_widths: Sequence[int]) -> None:
        super().__init__(config, width, query_widths)
        self.shape = (config.prompt_blocks, config.prompt_length, width)
        queues = [Stack(size) for size in query_widths] if config.queue_size else []  # one for each generator
        self.queues = cast(Sequence[Stack], nn.ModuleList(queues))
        self.dropout = Dropout(config.dropout)
        self.down = nn.Linear(self.query_width, config.rank, bias=False)
        self.up = nn.Linear(config.rank, config.prompt_blocks * config.prompt_length * width, bias=False)
        self.norm = nn.LayerNorm(width)
        # Training hardly moves the gain. At the usual 1, prefixes swamp the pretrained keys and values.
        nn.init.constant_(self.norm.weight, config.gain)

    def start_stage(self, stage: int) -> None:
        before, after = queue_history(self.config, stage)[-2:]
        staying = [place for place, token in enumerate(before) if token in after]
        for queue in self.queues:
            queue.push(0.02 * torch.randn(1, queue.frozen.shape[1]), keep=staying)

    def stage_tokens(self) -> list[Tensor] | None:
        return [queue() for queue in self.queues] or None

    def forward(self, query: Tensor) -> Tensor:
        """Eq. 1: LayerNorm(LowRankLinear(DropOut(query)))."""
        return self.norm(self.up(self.down(self.dropout(query))).unflatten(1, self.shape))
