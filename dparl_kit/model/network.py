"""The whole model, in the order that an image passes through it: generator, prompts, backbone, embedding."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dparl_kit.config import Config
from dparl_kit.data.batches import draws
from dparl_kit.errors import UserError
from dparl_kit.model.arcface import ArcFace
from dparl_kit.model.encoder import Encoder, twin
from dparl_kit.model.pools import CodaPrompt
from dparl_kit.model.registry import prompt_class
from dparl_kit.model.tuning import tune
from dparl_kit.model.weights import create_vit, drawing_from
from dparl_kit.model.whitening import Whitening


@contextmanager
def seeded(purpose: str, seed: int, stage: int = 0) -> Iterator[None]:
    """Seed torch's CPU draws for a while, and give the caller's back. Weights are drawn there for any device."""
    with drawing_from(int(draws(purpose, seed, stage).integers(2**63))):
        yield


class Network(nn.Module):
    """Starts at stage 0, as the pretrained backbone alone. `stages` is how many CODA-Prompt's pool is shared among."""

    def __init__(self, config: Config, stages: int) -> None:
        super().__init__()
        self.config, self.stage, self.dtype = config, 0, torch.float32
        self.classes: dict[str, int] = {}  # label to prototype
        self.old_classes = 0  # how many of them earlier stages brought
        source = prompt_class(config.choices.prompts)
        self.backbone = self._encoder(config.backbone, config.weights)
        self.width = self.backbone.width
        if source is not None and config.prompt_blocks > self.backbone.depth:
            raise UserError(f"prompt_blocks is {config.prompt_blocks}, but the backbone has {self.backbone.depth}.")

        # The generator is made before tuning, so it never sees an adapter.
        generators = []
        self.shares_weights = not config.generator_names and config.choices.tuning != "full"
        if source is not None and source.uses_query:
            files: Sequence[str | None] = config.generator_weights or [None] * len(config.generator_names)
            generators = [self._encoder(*named) for named in zip(config.generator_names, files, strict=True)]
            generators = generators or [twin(self.backbone) if self.shares_weights else copy.deepcopy(self.backbone)]
        self.generators: Any = nn.ModuleList(generators)

        with seeded("weights", config.seed):
            tune(self.backbone.vit, config)
            config = CodaPrompt.shared_among(config, stages)
            widths = [generator.width for generator in generators] or [self.width]
            self.prompts = None if source is None else source(config, self.width, widths)
        self.head = ArcFace(self.width, config.scale, config.margin)
        self.whitening = Whitening(self.width) if config.whitens else None
        self.eval()

    def _encoder(self, name: str, weights: str | None) -> Encoder:
        return Encoder(create_vit(name, self.config.image_size, weights, self.config.pretrained), self.config.fast)

    def place(self, device: torch.device, dtype: torch.dtype = torch.float32, compiled: bool = False) -> "Network":
        """Move to the device, with the blocks' frozen matrices in `dtype`. What learns stays in float32."""
        self.dtype = dtype
        for encoder in (self.backbone, *self.generators):
            encoder.compiled = compiled
            for layer in encoder.vit.blocks.modules():
                if isinstance(layer, nn.Linear) and not layer.weight.requires_grad:
                    layer.to(dtype)
        return self.to(device)

    @property
    def device(self) -> torch.device:
        return self.backbone.mean.device

    @property
    def learns(self) -> bool:
        return self.prompts is not None or self.config.choices.tuning != "frozen"

    def start_stage(self, labels: Sequence[str]) -> None:
        """Make room for the next stage. A class that was seen before keeps its prototype."""
        self.stage, self.old_classes = self.stage + 1, len(self.classes)
        for label in labels:
            self.classes.setdefault(label, len(self.classes))
        with seeded("weights", self.config.seed, self.stage):
            if self.prompts is not None:
                self.prompts.start_stage(self.stage)
                self.prompts.to(self.device)
            self.head.grow(len(self.classes) - len(self.head.prototypes))

    def query(self, pixels: Tensor, tokens: Tensor | None = None) -> Tensor:
        """The generators' CLS vectors for an image and the stage tokens: the inner part of Eq. 2."""
        assert self.prompts is not None
        if not self.generators:
            return pixels.new_zeros(pixels.shape[0], self.width)
        extras: Any = self.prompts.stage_tokens()
        extras = extras or [None] * len(self.generators)
        with self._autocast():
            vectors = [
                generator(generator.tokens(pixels) if tokens is None else tokens, extra=extra)
                for generator, extra in zip(self.generators, extras, strict=True)
            ]
        return torch.cat(vectors, dim=1)

    def forward(
        self, pixels: Tensor, noise: Tensor | None = None, query: Tensor | None = None
    ) -> tuple[Tensor, Tensor | float]:
        """The backbone's CLS vectors, and the prompt source's own loss.

        `noise` holds dropout's uniform draws, in training. `query` spares the generator's pass where it is known.
        """
        with self._autocast():
            tokens = self.backbone.tokens(pixels)
        prefixes: Any = ()
        penalty: Tensor | float = 0.0
        if self.prompts is not None and self.stage:
            if query is None:
                query = self.query(pixels, tokens if self.shares_weights and self.config.fast else None)
            if noise is not None:
                penalty = self.prompts.penalty(query)
                if rate := self.prompts.query_dropout:
                    query = query * (noise >= rate) / (1 - rate)
            prefixes = self._by_block(self.prompts(query))
        with self._autocast():
            return self.backbone(tokens, prefixes, self.config.prefix_position == "before"), penalty

    def finish(self, features: Tensor) -> Tensor:
        """CLS vectors to the unit vectors that are searched."""
        vectors = F.normalize(features, dim=1)
        return vectors if self.whitening is None or not self.stage else self.whitening(vectors)

    def embed(self, pixels: Tensor) -> Tensor:
        return self.finish(self(pixels)[0])

    def train(self, mode: bool = True) -> "Network":
        """Only the prompt source has a training mode: the ViTs never drop paths or patches."""
        super().train(False)
        if self.prompts is not None:
            self.prompts.train(mode)
        return self

    def learned_state(self) -> dict[str, Tensor]:
        """All that training has made, which is what a checkpoint holds."""
        return {
            name: tensor.detach()
            for name, tensor in self.state_dict(keep_vars=True).items()
            if tensor.requires_grad or not name.startswith(("backbone.", "generators."))
        }

    def _by_block(self, prefixes: Tensor | list[Tensor]) -> Sequence[Tensor]:
        blocks = prefixes.unbind(1) if isinstance(prefixes, Tensor) else prefixes
        for block in blocks:
            if (
                block.ndim != 3
                or block.shape[1] % 2
                or block.shape[2] != self.width
                or len(blocks) > self.backbone.depth
            ):
                raise UserError(
                    f"A prompt source must give (images, at most {self.backbone.depth} blocks, an even length, "
                    f"{self.width}); this one gave {len(blocks)} blocks of shape {tuple(block.shape)}."
                )
        return blocks

    def _autocast(self) -> AbstractContextManager:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)
