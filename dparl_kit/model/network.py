"""The whole model, in the order that an image passes through it: generator, prompts, backbone, embedding."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Self, cast

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from dparl_kit import rng
from dparl_kit.config import Config
from dparl_kit.errors import UserError
from dparl_kit.model.backbone import ViT
from dparl_kit.model.lora import merge_lora
from dparl_kit.model.losses import LOSSES, Loss
from dparl_kit.model.pretrained import Origins, frozen_models, tuned_backbone
from dparl_kit.model.prompts import PROMPTS
from dparl_kit.model.whitening import Projection, Whitening


class Network(nn.Module):
    """It starts at stage 0, as the pretrained backbone alone, in evaluation mode. Pixels go from 0 to 1."""

    def __init__(self, config: Config, *, with_loss: bool = True) -> None:
        super().__init__()
        self.config = config
        self.stage = 0
        self.classes: dict[str, int] = {}  # from a label to its number in the loss
        self.dtype = torch.float32
        source = PROMPTS[config.choices.prompts]

        pretrained = frozen_models(config)
        self.weights_digests = [model.digest for model in pretrained]
        backbone, *generators = [model.create() for model in pretrained]
        if source.uses_query and not generators:
            generators = [copy.deepcopy(backbone)]  # before tuning, which a generator never sees
        self.origins = Origins([backbone, *generators])
        vits = [ViT(cast(VisionTransformer, model), config.fast) for model in generators]
        self.generators = cast(Sequence[ViT], nn.ModuleList(vits))

        with rng.seeded("weights", config.seed):
            self.backbone = tuned_backbone(backbone, config)
            self.width = self.backbone.width
            self.prompts = source(config, self.width, [model.width for model in self.generators] or [self.width])
            # Where nothing trains, random prototypes would stay random.
            loss_config = config if self.learns else config.replace(prototypes="means", projector=False)
            self.loss = (LOSSES[config.loss] if with_loss else Loss)(loss_config, self.width)
        self.whitening = Whitening(self.width) if config.whitens else None
        self.projection = Projection(self.width, config.dimension) if config.dimension else None
        self.origins.settle(self)
        self.eval()

    def start_stage(self, labels: Iterable[str]) -> None:
        """Make room for the next stage. A class that was seen before keeps its number."""
        self.stage += 1
        for label in labels:
            self.classes.setdefault(label, len(self.classes))
        with rng.seeded("weights", self.config.seed, self.stage):
            self.prompts.start_stage(self.stage)
            self.loss.grow(len(self.classes))
        self.prompts.to(self.device)
        self.loss.to(self.device)

    def query(self, pixels: Tensor) -> Tensor:
        """The generators' CLS vectors for an image and the stage tokens: the inner part of Eq. 2."""
        if not self.generators:
            return pixels.new_zeros(pixels.shape[0], self.width)
        queues: Sequence[Tensor | None] = self.prompts.stage_tokens() or [None] * len(self.generators)
        with self.autocast():
            vectors = [model(pixels, stage_tokens=queue) for model, queue in zip(self.generators, queues, strict=True)]
        return torch.cat(vectors, dim=1)

    def prefixes(self, query: Tensor) -> Sequence[Tensor]:
        """The prompts for each leading block, (images, length, width): the outer part of Eq. 2."""
        prompts = self.prompts(query)
        blocks = prompts.unbind(1) if isinstance(prompts, Tensor) else prompts
        depth = cast(ViT, self.backbone).depth
        for block in blocks:
            if len(blocks) > depth or block.ndim != 3 or block.shape[1] % 2 or block.shape[2] != self.width:
                raise UserError(
                    f"A prompt source must give (images, at most {depth} blocks, an even length, {self.width}); "
                    f"this one gave {len(blocks)} blocks of shape {tuple(block.shape)}."
                )
        return blocks

    def forward(self, pixels: Tensor, query: Tensor | None = None, patch_share: float = 1.0) -> Tensor:
        """The backbone's vectors, which the loss sees. A `query` that is known spares the generator's pass."""
        prefixes: Sequence[Tensor] = ()
        if self.stage > 0 and self.prompts.makes_prefixes:
            prefixes = self.prefixes(self.query(pixels) if query is None else query)
        with self.autocast():
            if isinstance(self.backbone, ViT):
                return self.backbone(pixels, prefixes, share=patch_share)
            return self.backbone(pixels)

    def finish(self, features: Tensor) -> Tensor:
        """The backbone's vectors to the unit vectors that are searched."""
        vectors = F.normalize(features, dim=1)
        for step in (self.whitening, self.projection):
            if step is not None and self.stage > 0:
                vectors = step(vectors)
        return vectors

    def embed(self, pixels: Tensor) -> Tensor:
        return self.finish(self(pixels))

    @property
    def dimension(self) -> int:
        """The length of what `embed` gives."""
        return self.config.dimension if self.config.dimension and self.stage > 0 else self.width

    @property
    def learns(self) -> bool:
        """Whether training can change an embedding."""
        return self.prompts.makes_prefixes or any(weight.requires_grad for weight in self.backbone.parameters())

    def learned_state(self) -> dict[str, Tensor]:
        """All but the frozen pretrained tensors, which is what a checkpoint holds."""
        return {name: tensor for name, tensor in self.state_dict().items() if name not in self.origins.frozen}

    def train(self, mode: bool = True) -> Self:
        """Pretrained layers stay in evaluation mode: they drop nothing, and BatchNorm keeps its statistics."""
        super().train(mode)
        for layer in self.origins.layers:
            layer.training = False
        return self

    def snapshot(self) -> Self:
        """A copy that later training leaves as it is. It shares the frozen weights, so that they take memory once."""
        tensors = self.state_dict(keep_vars=True)
        shared = {id(tensors[name]): tensors[name] for name in self.origins.frozen}
        return copy.deepcopy(self, shared).eval()

    @torch.no_grad()
    def merged(self) -> Self:
        """For embedding many images: a snapshot with any LoRA merged into the weights."""
        if not self.config.fast or not any(hasattr(layer, "lora_A") for layer in self.backbone.modules()):
            return self
        network = self.snapshot()
        merge_lora(network.backbone)
        return network

    def place(self, device: torch.device, dtype: torch.dtype = torch.float32, compiled: bool = False) -> Self:
        """Move to the device, and compute in `dtype`. What learns stays in float32."""
        self.dtype = dtype
        for model in (self.backbone, *self.generators):
            if isinstance(model, ViT):
                model.compiled = compiled
        # Autocast would cast the blocks' frozen matrices again at each step.
        for prefix, layer in self.named_modules():
            if isinstance(layer, nn.Linear) and ".blocks." in prefix:
                for name, weight in layer.named_parameters(prefix, recurse=False):
                    if name in self.origins.frozen:
                        weight.data = weight.data.to(dtype)
        return self.to(device)

    @property
    def device(self) -> torch.device:
        return self.backbone.mean.device

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)
