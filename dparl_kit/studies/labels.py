"""What tables and figures call a system, a score and a setting. None of it holds a path of this machine."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from dparl_kit.config import LOGISTICS, SETTINGS, Config, Method

SCORES = {"recall_at_1": "Recall@1", "map_at_r": "MAP@R", "top_1": "Top-1 accuracy"}
SYSTEMS = {
    "dparl": "DPaRL",
    "dpg": "DPG",
    "l2p": "L2P",
    "dualprompt": "DualPrompt",
    "coda": "CODA-Prompt",
    "static": "Static prefix",
    "lora": "LoRA",
    "adapter": "Adapter",
    "finetune": "Fine-tuning",
    "er": "ER",
    "lwf": "LwF",
    "zero_shot": "Pretrained backbone",
    "whitened": "Whitened backbone",
    "joint": "Joint training",
}
CHOICES = SYSTEMS | {"dynamic": "DPG", "dual": "DualPrompt", "full": "fine-tuning", "adapter": "adapter"}
# A system's label states its choices, seeds are averaged, and logistics change no result.
UNLISTED = ("method", *Method._fields, "seed", *LOGISTICS)


def label(name: str) -> str:
    """What readers call the system with this `config.name`."""
    if name in SYSTEMS:
        return SYSTEMS[name]
    if name.endswith("++"):
        return f"{label(name.removesuffix('++'))}++"
    if name.startswith("joint+"):
        return f"{label(name.removeprefix('joint+'))}, joint"
    return " + ".join(CHOICES.get(choice, choice) for choice in name.split("+"))


def stated_settings(configs: Iterable[Config]) -> list[str]:
    """The settings that must be stated to describe these configs: the data, the preset, and any departure from it."""
    departing = {name for config in configs for name in config.departures} - {"data", *UNLISTED}
    return ["data", "preset", *(name for name in SETTINGS if name in departing)]


def differing_settings(configs: Sequence[Config]) -> list[str]:
    """Those of them in which the configs differ."""
    staged = [config for config in configs if not config.joint]  # joint training has one stage, whatever is set
    return [
        name
        for name in stated_settings(configs)
        if len({getattr(config, name) for config in (staged if name == "stages" else configs)}) > 1
    ]


def setting_text(config: Config, name: str) -> str:
    """As in `rank=64`."""
    value = config.data_name if name == "data" else getattr(config, name)
    values = value if isinstance(value, tuple) else [value]
    if name.endswith("weights") and value:
        values = [Path(file).name for file in values]
    return f"{name}={','.join(map(str, values)) or None}"
