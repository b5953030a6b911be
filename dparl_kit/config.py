"""Every setting of a run, and the presets. Notebooks, widgets, the command line and run records share these names."""

import dataclasses
import difflib
import math
import numbers
import os
import types
import typing
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dparl_kit.errors import UserError


class Method(NamedTuple):
    """A method is three independent choices."""

    prompts: str
    tuning: str
    retention: str = "none"


METHODS = {
    "dparl": Method("dynamic", "lora"),
    "dpg": Method("dynamic", "frozen"),
    "l2p": Method("l2p", "frozen"),
    "dualprompt": Method("dual", "frozen"),
    "coda": Method("coda", "frozen"),
    "static": Method("static", "frozen"),
    "lora": Method("none", "lora"),
    "adapter": Method("none", "adapter"),
    "finetune": Method("none", "full"),
    "er": Method("none", "full", "replay"),
    "lwf": Method("none", "full", "distill"),
    "zero_shot": Method("none", "frozen"),
    "whitened": Method("none", "frozen"),  # with `whiten`
    "joint": Method("dynamic", "lora"),  # in one stage
    "dpg++": Method("dynamic", "frozen"),  # with two generators
    "dparl++": Method("dynamic", "lora"),
}
CLIP = "vit_base_patch16_clip_quickgelu_224.openai"
DINOV2 = "vit_base_patch14_dinov2.lvd142m"

# How `recommended` departs from the paper's recipe.
INGREDIENTS: dict[str, dict[str, Any]] = {
    "whitening": {"whiten": True},
    "prototypes at class means": {"prototypes": "means"},
    "larger LoRA, on every layer": {"lora_rank": 16, "lora_layers": "all"},
    "milder crops": {"min_crop": 0.5},
    "softer loss": {"scale": 16.0, "margin": 0.2},
    "absent classes as weak rivals": {"absent_weight": 0.01},
    "weights blended across stages": {"blend": "auto"},
    "few epochs of small batches": {"epochs": 5, "batch_size": 32},
    "dropping the prompts": {"method": "lora"},
}

# The fields' defaults are the paper's recipe; a preset lists where it departs from them.
PRESETS: dict[str, dict[str, Any]] = {
    "demo": {
        "backbone": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "image_size": 80,
        "test_crop": 1.0,
        "rank": 64,
        "lora_rank": 16,
        "lora_layers": "all",
        "scale": 16.0,
        "margin": 0.1,
        "epochs": 2,
        "batch_size": 32,
        "min_crop": 0.5,
        "prototypes": "means",
    },
    "paper": {},
    "recommended": {name: value for settings in INGREDIENTS.values() for name, value in settings.items()},
}

# These say where and in what pieces the work is done, so they stay out of a run's fingerprint.
LOGISTICS = ("out", "device", "keep", "accumulate", "compile")


def within(default: float | None, low: float, high: float = math.inf, *, above: bool = False) -> Any:
    """A numeric field from `low` (or just `above` it) to `high`."""
    return field(default=default, metadata={"range": (low, high, above)})


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of one run; `docs/settings.md` describes each. Start from `Config.from_preset`."""

    # Data
    data: str = "demo"
    stages: int | None = within(None, 1)
    holdout: float = within(0.5, 0, 0.99)
    validation: float = within(0.0, 0, 0.99)
    split_seed: int = within(0, 0)
    shuffle_classes: bool = False
    shots: int | None = within(None, 1)
    protocol: Literal["open", "closed"] = "open"

    # Method
    method: str = "dparl"
    prompts: str | None = None
    tuning: Literal["frozen", "lora", "adapter", "full"] | None = None
    retention: Literal["none", "replay", "distill"] | None = None

    # Backbone
    backbone: str = "vit_base_patch16_224.augreg_in21k"
    weights: str | None = None
    pretrained: bool = True
    image_size: int = within(224, 16, 1024)
    lora_rank: int = within(2, 1)
    lora_layers: Literal["qkv", "all"] = "qkv"
    adapter_width: int = within(64, 1)

    # Prompts
    generators: tuple[str, ...] = ()
    generator_weights: tuple[str, ...] = ()
    rank: int = within(256, 1)
    queue_size: int = within(5, 0)
    queue_order: Literal["fifo", "filo", "random"] = "fifo"
    prompt_length: int = within(8, 2)
    prompt_blocks: int = within(5, 1)
    prefix_position: Literal["after", "before"] = "after"
    gain: float = within(0.1, 0)
    dropout: float = within(0.1, 0, 0.99)
    key_weight: float = within(1.0, 0)
    components: int | None = within(None, 1)

    # Loss
    scale: float = within(32.0, 0, above=True)
    margin: float = within(0.3, 0, 1.5)
    prototypes: Literal["random", "means"] = "random"
    absent_weight: float = within(1.0, 0, 1)
    memory_size: int = within(2000, 1)
    temperature: float = within(2.0, 0, above=True)
    distill_weight: float = within(1.0, 0)

    # Schedule
    epochs: int = within(20, 1)
    batch_size: int = within(128, 1)
    lr: float = within(1e-3, 0, above=True)
    backbone_lr: float = within(5e-5, 0, above=True)
    min_crop: float = within(0.08, 0, 1, above=True)
    test_crop: float = within(0.875, 0.5, 1)
    seed: int = within(0, 0, 2**32 - 1)

    # After each stage
    blend: float | Literal["auto"] = within(1.0, 0, 1, above=True)
    whiten: bool = False

    # Execution
    device: str = "auto"
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    fast: bool = True
    compile: bool | None = None
    accumulate: int = within(1, 1)
    out: str = "runs"
    keep: Literal["all", "last"] = "all"

    @classmethod
    def from_preset(cls, preset: str = "demo", **settings: Any) -> "Config":
        """A preset with some settings changed. A setting given as `None` keeps the preset's value."""
        require_one_of("preset", preset, PRESETS)
        require_settings(settings)
        return cls(**PRESETS[preset] | {name: value for name, value in settings.items() if value is not None})

    def replace(self, **settings: Any) -> "Config":
        """A copy with some settings changed."""
        require_settings(settings)
        return dataclasses.replace(self, **settings)

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            value = convert(setting.name, getattr(self, setting.name), setting.type)
            if isinstance(value, int | float) and setting.metadata:
                _require_range(setting.name, value, *setting.metadata["range"])
            object.__setattr__(self, setting.name, value)
        require_one_of("method", self.method, METHODS)
        if self.prompt_length % 2:
            raise UserError(f"prompt_length must be even, half for keys and half for values, not {self.prompt_length}.")
        if self.generator_weights and len(self.generator_weights) != len(self.generator_names):
            raise UserError(f"generator_weights needs one file for each of the generators {self.generator_names}.")
        if self.choices.retention == "replay" and self.batch_size < 2:
            raise UserError("Replay fills half of each batch, so batch_size must be at least 2.")

    @property
    def choices(self) -> Method:
        """What `method` stands for, with any choice that was given explicitly in its place."""
        named = METHODS[self.method]
        return Method(self.prompts or named.prompts, self.tuning or named.tuning, self.retention or named.retention)

    @property
    def generator_names(self) -> tuple[str, ...]:
        """The frozen ViTs that read the image for the prompt source; empty where the backbone's own weights do."""
        return self.generators or ((CLIP, DINOV2) if self.method.endswith("++") else ())

    @property
    def data_name(self) -> str:
        """The data's name in titles and folders, without its path."""
        data = Path(self.data).absolute()
        return data.parent.name if data.name == "manifest.csv" else data.stem

    @property
    def whitens(self) -> bool:
        return self.method == "whitened" or (self.whiten and self.method != "zero_shot")

    @property
    def name(self) -> str:
        """The system's name in tables and folders: a method's, or its choices, as in `coda+lora`."""
        if self.choices == METHODS[self.method]:
            return self.method
        named = [name for name, choices in METHODS.items() if choices == self.choices]
        name = named[0] if named else "+".join(choice for choice in self.choices if choice not in ("none", "frozen"))
        name += "++" * self.method.endswith("++")
        return f"joint+{name}" if self.method == "joint" else name


def require_one_of(what: str, value: object, valid: Iterable[str]) -> None:
    valid = list(valid)
    if value not in valid:
        close = difflib.get_close_matches(str(value), valid, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UserError(f"Unknown {what} {value!r}.{hint} Valid: {', '.join(valid)}.")


def require_settings(names: Iterable[str]) -> None:
    for name in names:
        require_one_of("setting", name, (setting.name for setting in dataclasses.fields(Config)))


def convert(name: str, value: Any, kind: Any) -> Any:
    """Give a value its field's type. The command line and papermill hand over text, and grids hand over NumPy."""
    words: tuple[str, ...] = ()
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        kind, other = typing.get_args(kind)  # None, or words such as "auto"
        words = typing.get_args(other)
        if not words and (value is None or (isinstance(value, str) and value in ("None", "null"))):
            return None
        if isinstance(value, str) and value in words:
            return str(value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if typing.get_origin(kind) is Literal:
        require_one_of(name, value, typing.get_args(kind))
        return str(value)
    if typing.get_origin(kind) is tuple and isinstance(value, str | list | tuple):
        parts = value.strip("[]()").split(",") if isinstance(value, str) else value
        return tuple(text for part in parts if (text := str(part).strip(" '\"")))
    if kind is str and isinstance(value, str) and value:
        return str(value)
    if kind is bool and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if kind in (int, float) and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if math.isfinite(number) and (kind is float or number.is_integer()):
            return kind(number)
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}.get(kind, "a list of names")
    raise UserError(f"{name} must be {' or '.join([wanted, *map(repr, words)])}, not {value!r}.")


def _require_range(name: str, value: float, low: float, high: float, above: bool) -> None:
    if value < low or value > high or (above and value == low):
        upper = f" and at most {high}" if math.isfinite(high) else ""
        raise UserError(f"{name} must be {'above' if above else 'at least'} {low}{upper}, not {value}.")
