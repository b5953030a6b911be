"""Every setting of a run, and the presets. Notebooks, widgets, the command line and run records share these names."""

import dataclasses
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dparl_kit.errors import UserError, require_one_of
from dparl_kit.parsing import convert


class Method(NamedTuple):
    """The choices that a method's name stands for. The loss and the augmentation are settings of their own."""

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
DEFAULT_STAGES = 10
CLIP = "vit_base_patch16_clip_quickgelu_224.openai"
DINOV2 = "vit_base_patch14_dinov2.lvd142m"

# The fields' defaults are the paper's recipe; a preset lists where it departs from them.
RECOMMENDED: dict[str, Any] = {
    "method": "lora",
    "backbone": "vit_base_patch14_reg4_dinov2.lvd142m",
    "fit": "pad",
    "test_crop": 1.0,
    "lora_rank": 16,
    "lora_layers": "all",
    "loss": "cosface",
    "margin": 0.2,
    "prototypes": "means",
    "absent_weight": 0.01,
    "projector": True,
    "contrast": 1.0,
    "epochs": 5,
    "batch_size": 32,
    "min_crop": 0.5,
    "blend": "auto",
    "whiten": True,
}
PRESETS: dict[str, dict[str, Any]] = {
    "demo": {
        "backbone": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "image_size": 80,
        "fit": "pad",
        "test_crop": 1.0,
        "rank": 64,
        "gain": 0.1,
        "lora_rank": 16,
        "lora_layers": "all",
        "loss": "cosface",
        "margin": 0.2,
        "epochs": 2,
        "batch_size": 32,
        "min_crop": 0.5,
        "prototypes": "means",
    },
    "laptop": {
        **RECOMMENDED,
        "backbone": "vit_small_patch14_reg4_dinov2.lvd142m",
        "image_size": 224,
        "stages": 1,
        "holdout": 0.1,
        "projector": False,
        "contrast": 0.0,
        "batch_size": 16,
        "patch_share": 0.4,
    },
    "paper": {},
    "recommended": RECOMMENDED,
}

# These say where and in what pieces the work is done, so they stay out of a run's fingerprint.
LOGISTICS = ("out", "device", "keep", "accumulate", "compile")
IN_MEMORY = "<in memory>"  # what a run records in place of a path


def within(default: float | None, low: float, high: float = math.inf, *, above: bool = False) -> Any:
    """A numeric field from `low` (or just `above` it) to `high`."""
    return field(default=default, metadata={"range": (low, high, above)})


@dataclass(frozen=True, eq=False, repr=False)
class InMemory:
    """Data that was given as a table or as arrays, and not as a path. It lets a `Config` stay hashable."""

    value: object

    def __repr__(self) -> str:
        return IN_MEMORY


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of one run; `docs/settings.md` describes each. Start from `Config.from_preset`."""

    # Where the settings came from, for captions and for changing the preset
    preset: str = field(default="paper", compare=False)
    given: tuple[str, ...] = field(default=(), compare=False, repr=False)  # the names of those set explicitly

    # Data
    data: str | InMemory = "demo"
    labels: Literal["leaf", "top"] | None = None
    stages: int | None = within(None, 1)
    holdout: float = within(0.5, 0, 0.99)
    validation: float = within(0.0, 0, 0.99)
    split_seed: int = within(0, 0)
    shuffle_classes: bool = False
    shots: int | None = within(None, 1)
    protocol: Literal["open", "closed"] = "open"
    ks: tuple[int, ...] = (1, 2, 4, 8, 10)

    # Method
    method: str = "dparl"
    prompts: str | None = None
    tuning: str | None = None
    retention: str | None = None
    loss: str = "arcface"
    augment: str = "crop_and_flip"

    # Backbone
    backbone: str = "vit_base_patch16_224.augreg_in21k"
    weights: str | None = None
    pretrained: bool = True
    image_size: int = within(224, 16, 1024)
    fit: Literal["crop", "pad", "squash"] = "crop"
    lora_rank: int = within(2, 1, 1024)
    lora_layers: Literal["qkv", "all"] = "qkv"
    adapter_width: int = within(64, 1, 4096)

    # Prompts
    generators: tuple[str, ...] = ()
    generator_weights: tuple[str, ...] = ()
    rank: int = within(256, 1, 4096)
    queue_size: int = within(5, 0)
    queue_order: Literal["fifo", "filo", "random"] = "fifo"
    prompt_length: int = within(8, 2, 256)
    prompt_blocks: int = within(5, 1, 64)
    prefix_position: Literal["after", "before"] = "after"
    gain: float = within(0.4, 0)
    dropout: float = within(0.1, 0, 0.99)
    key_weight: float = within(1.0, 0)
    components: int | None = within(None, 1, 1000)

    # Loss
    scale: float = within(16.0, 0, above=True)
    margin: float = within(0.1, 0, 1.5)
    prototypes: Literal["random", "means"] = "random"
    absent_weight: float = within(1.0, 0, 1)
    projector: bool = False
    contrast: float = within(0.0, 0)

    # Retention
    memory_size: int = within(2000, 1)
    temperature: float = within(2.0, 0, above=True)
    distill_weight: float = within(1.0, 0)

    # Schedule
    epochs: int = within(20, 1)
    batch_size: int = within(128, 1)
    per_class: int | None = within(None, 2)
    lr: float = within(1e-3, 0, above=True)
    backbone_lr: float = within(5e-5, 0, above=True)
    weight_decay: float = within(0.0, 0)
    warmup: float = within(0.0, 0, 0.99)
    min_crop: float = within(0.08, 0, 1, above=True)
    flip: bool = True
    recolour: bool = False
    patch_share: float = within(1.0, 0, 1, above=True)
    test_crop: float = within(0.875, 0.5, 1)
    seed: int = within(0, 0, 2**32 - 1)

    # After each stage
    blend: float | Literal["auto"] = within(1.0, 0, 1, above=True)
    whiten: bool = False
    dimension: int | None = within(None, 2)

    # Execution
    device: str = "auto"
    precision: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    fast: bool = True
    compile: bool | None = None
    accumulate: int = within(1, 1)
    out: str = "runs"
    keep: Literal["all", "last"] = "all"

    @classmethod
    def from_preset(cls, preset: str = "demo", **settings: object) -> "Config":
        """A preset with some settings changed. A setting given as `None` keeps the preset's value."""
        require_one_of("preset", preset, PRESETS)
        given = {name: value for name, value in settings.items() if value is not None}
        for name in settings:
            require_one_of("setting", name, SETTINGS)
        return cls(preset=preset, **PRESETS[preset]).replace(**given)

    def replace(self, **settings: Any) -> "Config":
        """A copy with some settings changed. Another `preset` changes all that were not set explicitly."""
        preset = settings.pop("preset", None)
        for name in settings:
            require_one_of("setting", name, SETTINGS)
        if preset is not None and preset != self.preset:
            explicit = {name: getattr(self, name) for name in self.given} | self.departures
            return Config.from_preset(preset).replace(**explicit | settings)
        given = tuple(dict.fromkeys([*self.given, *settings]))
        return dataclasses.replace(self, given=given, **settings)

    def with_full_paths(self) -> "Config":
        """A copy that means the same files from any folder."""

        def full(path: str) -> str:
            return str(Path(path).expanduser().absolute())

        is_path = isinstance(self.data, str) and self.data not in ("demo", IN_MEMORY)
        return dataclasses.replace(
            self,
            data=full(str(self.data)) if is_path else self.data,
            weights=self.weights and full(self.weights),
            generator_weights=tuple(map(full, self.generator_weights)),
            out=full(self.out),
        )

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            value = getattr(self, setting.name)
            value = _as_data(value) if setting.name == "data" else convert(setting.name, value, setting.type)
            if isinstance(value, int | float) and setting.metadata:
                _require_range(setting.name, value, *setting.metadata["range"])
            object.__setattr__(self, setting.name, value)
        require_one_of("preset", self.preset, PRESETS)
        require_one_of("method", self.method, METHODS)
        if not self.ks or min(self.ks) < 1:
            raise UserError(f"ks must list whole numbers of 1 or more, such as 1,10,100, not {self.ks}.")
        if self.prompt_length % 2:
            raise UserError(f"prompt_length must be even, half for keys and half for values, not {self.prompt_length}.")
        if self.generator_weights and len(self.generator_weights) != len(self.generator_names):
            raise UserError(f"generator_weights needs one file for each of the generators {self.generator_names}.")
        if self.per_class and self.batch_size < 2 * self.per_class:
            raise UserError(
                f"A batch needs two classes, so with per_class={self.per_class}, batch_size must be at least "
                f"{2 * self.per_class}, not {self.batch_size}."
            )
        if self.choices.retention == "replay" and self.batch_size < 2:
            raise UserError("Replay fills half of each batch, so batch_size must be at least 2.")

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting by name."""
        return {name: getattr(self, name) for name in SETTINGS}

    @property
    def departures(self) -> dict[str, Any]:
        """The settings that differ from the preset's."""
        usual = Config(**PRESETS[self.preset])
        return {name: value for name, value in self.settings.items() if value != getattr(usual, name)}

    @property
    def choices(self) -> Method:
        """What `method` stands for, with any choice that was given explicitly in its place."""
        named = METHODS[self.method]
        return Method(self.prompts or named.prompts, self.tuning or named.tuning, self.retention or named.retention)

    @property
    def joint(self) -> bool:
        """Whether all classes come in one stage, for the upper bound."""
        return self.method == "joint"

    @property
    def whitens(self) -> bool:
        return self.method == "whitened" or (self.whiten and self.method != "zero_shot")

    @property
    def generator_names(self) -> tuple[str, ...]:
        """The frozen ViTs that read the image for the prompt source; empty where the backbone's own weights do."""
        if not self.generators and self.method.endswith("++"):
            return (CLIP, DINOV2)
        return self.generators

    @property
    def data_name(self) -> str:
        """The data's name in titles and folders, without its path."""
        if isinstance(self.data, InMemory) or self.data == IN_MEMORY:
            return "images in memory"
        data = Path(self.data).absolute()
        return data.parent.name if data.name == "manifest.csv" else data.stem

    @property
    def name(self) -> str:
        """The system's name in tables and folders: a method's, or its choices, as in `coda+lora`."""
        if self.choices == METHODS["zero_shot"]:
            return "whitened" if self.whitens else "zero_shot"
        if self.choices == METHODS[self.method]:
            return self.method
        joined = "+".join(choice for choice in self.choices if choice not in ("none", "frozen"))
        name = next((name for name, choices in METHODS.items() if choices == self.choices), joined)
        if self.method.endswith("++"):
            return f"{name}++"
        return f"joint+{name}" if self.joint else name


SETTINGS = tuple(setting.name for setting in dataclasses.fields(Config) if setting.compare)


def _as_data(data: object) -> str | InMemory:
    if data is None or isinstance(data, str | os.PathLike | int | float):
        return convert("data", data, str)
    if isinstance(data, InMemory):
        return data
    return InMemory(list(data) if isinstance(data, Iterator) else data)  # it is read more than once


def _require_range(name: str, value: float, low: float, high: float, above: bool) -> None:
    if value < low or value > high or (above and value == low):
        upper = f" and at most {high}" if math.isfinite(high) else ""
        raise UserError(f"{name} must be {'above' if above else 'at least'} {low}{upper}, not {value}.")
