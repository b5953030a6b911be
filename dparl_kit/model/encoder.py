"""timm's ViT, run block by block so that attention can take prefixes and the input can take extra tokens."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

M = TypeVar("M", bound=nn.Module)


def twin(module: M) -> M:
    """A copy of a module that holds the very same frozen weights, so that they take memory once."""
    return copy.deepcopy(module, {id(weight): weight for weight in module.parameters() if not weight.requires_grad})


def attend(attention: Any, x: Tensor, prefix: Tensor | None, project: bool, rows: int | None, fused: bool) -> Tensor:
    """Eq. 3, for the first `rows` queries. The first half of `prefix` joins the keys, the second half the values."""
    heads = (attention.num_heads, attention.head_dim)
    q, k, v = attention.qkv(x).unflatten(2, (3, *heads)).unbind(2)  # each (images, tokens, heads, head width)
    q, k = attention.q_norm(q[:, :rows]), attention.k_norm(k)
    if prefix is not None:
        keys, values = prefix.to(v.dtype).chunk(2, dim=1)
        if project:
            keys = attention.k_norm(attention.qkv(keys).unflatten(2, (3, *heads))[:, :, 1])
            values = attention.qkv(values).unflatten(2, (3, *heads))[:, :, 2]
        else:
            keys, values = keys.unflatten(2, heads), values.unflatten(2, heads)
        k, v = torch.cat([keys, k], dim=1), torch.cat([values, v], dim=1)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if fused and not (q.is_cpu and q.dtype == torch.bfloat16):  # there, the fused kernel is the slower by far
        mixed = F.scaled_dot_product_attention(q, k, v)
    else:
        mixed = (q * attention.scale @ k.transpose(2, 3)).softmax(dim=3) @ v
    mixed = attention.norm(mixed.transpose(1, 2).flatten(2))
    if getattr(attention, "gate", None) is not None:
        mixed = mixed * attention.gate(x[:, :rows]).sigmoid()
    return attention.proj(mixed)


def run_block(block: Block, x: Tensor, prefix: Tensor | None, project: bool, rows: int | None, fused: bool) -> Tensor:
    x = x[:, :rows] + block.ls1(attend(block.attn, block.norm1(x), prefix, project, rows, fused)).to(x.dtype)
    update = block.ls2(block.mlp(block.norm2(x)))
    if hasattr(block, "adapter"):
        update = update + block.adapter(x)  # type: ignore[operator]
    return x + update.to(x.dtype)


@cache
def compiled_block() -> Callable[..., Tensor]:
    """One compiled function serves every block, and dynamic shapes serve every batch size and queue length."""
    # Its variants multiply: with and without a prefix, an adapter and gradients; all rows or one.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(run_block)


class Encoder(nn.Module):
    """A ViT with the normalisation that came with its weights. It takes pixels from 0 to 1."""

    mean: Tensor
    std: Tensor

    def __init__(self, vit: VisionTransformer, fast: bool = True) -> None:
        super().__init__()
        self.vit: Any = vit
        record: Any = vit.pretrained_cfg
        self.width: int = vit.embed_dim
        self.depth = len(vit.blocks)
        self.fast, self.compiled = fast, False
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(record[name]).view(3, 1, 1), persistent=False)

    def tokens(self, pixels: Tensor) -> Tensor:
        """(images, 3, size, size) to (images, tokens, width)."""
        patches = self.vit.patch_embed
        size = [count * side for count, side in zip(patches.grid_size, patches.patch_size, strict=True)]
        if list(pixels.shape[2:]) != size:  # the patches would leave out the right and bottom edges
            pixels = F.interpolate(pixels, size, mode="bilinear")
        x = patches.norm(patches.proj((pixels - self.mean) / self.std).flatten(2).transpose(1, 2))
        if self.vit.dynamic_img_size:
            x = x.unflatten(1, patches.grid_size)
        return self.vit.norm_pre(self.vit._pos_embed(x)).to(x.dtype)

    def forward(
        self,
        x: Tensor,
        prefixes: Sequence[Tensor | None] = (),
        project: bool = False,
        extra: Tensor | None = None,
    ) -> Tensor:
        """Tokens to the final CLS vector in float32, or to the model's own pooling where it has no CLS token.

        `prefixes` has an (images, length, width) tensor for each leading block; with `project` they pass through the
        key and value projections. `extra` (count, width) joins every image's tokens.
        """
        count, run = x.shape[1], compiled_block() if self.compiled else run_block
        only_cls = self.fast and self.vit.global_pool == "token"
        if extra is not None:
            x = torch.cat([x, self.vit.norm_pre(extra).to(x.dtype).expand(x.shape[0], -1, -1)], dim=1)
        for index, block in enumerate(self.vit.blocks):
            prefix = prefixes[index] if index < len(prefixes) else None
            if self.compiled:
                x, prefix = _resizable(x, 0, 1), None if prefix is None else _resizable(prefix, 0)
            x = run(block, x, prefix, project, 1 if only_cls and index == self.depth - 1 else None, self.fast)
        return self.vit.forward_head(self.vit.norm(x[:, :count].float()), pre_logits=True).float()


def _resizable(tensor: Tensor, *dimensions: int) -> Tensor:
    tensor = tensor.contiguous()
    torch._dynamo.maybe_mark_dynamic(tensor, dimensions)
    return tensor
