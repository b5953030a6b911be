"""How many numbers a method learns."""

from functools import lru_cache

import torch

from dparl_kit.config import Config
from dparl_kit.model.network import Network, seeded
from dparl_kit.model.pools import CodaPrompt
from dparl_kit.model.registry import prompt_class


def learned_numbers(network: Network) -> int:
    """Over all stages so far, without the prototypes and the whitening's sums."""
    state = network.learned_state()
    return sum(tensor.numel() for name, tensor in state.items() if name.startswith(("backbone.", "prompts.")))


def parameter_count(config: Config, stages: int | None = None) -> int:
    """The parameters that `config` learns in `stages` (its own, or 10), without the prototypes. It loads no weights."""
    stages = 1 if config.method == "joint" else stages or config.stages or 10
    # Only the prompt source is built anew as a slider moves; the ViTs' sizes are remembered.
    shape = Config(
        pretrained=False,
        prompts="dynamic",
        prompt_blocks=1,
        tuning=config.choices.tuning,  # type: ignore[arg-type]
        generators=config.generator_names,
        **{
            name: getattr(config, name)
            for name in ("backbone", "image_size", "lora_rank", "lora_layers", "adapter_width")
        },
    )
    count, width, query_widths = _backbone_sizes(shape)
    source = prompt_class(config.choices.prompts)
    if source is None:
        return count
    with seeded("weights", config.seed):
        prompts = source(CodaPrompt.shared_among(config, stages), width, query_widths)
        for stage in range(1, stages + 1):
            prompts.start_stage(stage)
    return count + sum(tensor.numel() for tensor in prompts.state_dict().values())


@lru_cache
def _backbone_sizes(config: Config) -> tuple[int, int, list[int]]:
    with torch.device("meta"):
        network = Network(config, 1)
    tuned = sum(weight.numel() for weight in network.backbone.parameters() if weight.requires_grad)
    return tuned, network.width, [generator.width for generator in network.generators]
