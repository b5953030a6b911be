"""What of the backbone learns: nothing, LoRA, AdaptFormer, or all of it."""

from typing import Any

from torch import Tensor, nn

from dparl_kit.config import Config


class Adapter(nn.Module):
    """AdaptFormer's bottleneck, parallel to a block's MLP. It adds nothing at the start."""

    def __init__(self, width: int, bottleneck: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, bottleneck), nn.Linear(bottleneck, width)
        for tensor in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(tensor)

    def forward(self, x: Tensor) -> Tensor:
        return 0.1 * self.up(self.down(x).relu())


def tune(vit: Any, config: Config) -> None:
    """Make part of a frozen float32 ViT trainable, in place."""
    match config.choices.tuning:
        case "lora":
            _add_lora(vit, config)
        case "adapter":
            for block in vit.blocks:
                block.adapter = Adapter(vit.embed_dim, config.adapter_width)
        case "full":
            vit.requires_grad_(True)


def _add_lora(vit: Any, config: Config) -> None:
    import peft  # takes seconds, which the other methods need not wait

    layers = r"attn\.qkv" if config.lora_layers == "qkv" else r"(attn\.qkv|attn\.proj|mlp\.fc1|mlp\.fc2)"
    # A pattern, because peft matches plain names by suffix. Alpha equals the rank, so the scale is 1.
    lora = peft.LoraConfig(r=config.lora_rank, lora_alpha=config.lora_rank, target_modules=rf"blocks\.\d+\.{layers}")
    peft.inject_adapter_in_model(lora, vit)
    for layer in vit.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.cast_input_dtype_enabled = False  # autocast would cast that float32 copy straight back
