"""The code that decides a run's result: the user's own choices, and the kit's modules that they run on.

`release.json` has those modules' digests as released. A run's fingerprint holds only what differs from them, so an
edit or a patch makes another run, and an upgrade does not. `make seal` writes that file for a new release.
"""

import json
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

from dparl_kit import __version__
from dparl_kit.code import Code, EarlierCode, digest_of
from dparl_kit.config import Config
from dparl_kit.storage import write_text
from dparl_kit.training.guards import chosen

RELEASE = Path(__file__).with_name("release.json")

# Which images go where is in the fingerprint as a table, so the code that reads folders and manifests is not.
DECIDING = ("rng", "data.augment", "data.batches", "data.views", "data.images.", "model.", "metrics.", "training.")
NOT_DECIDING = (
    *("images.limits", "images.unreadable", "model.hardware", "model.size", "metrics.continual", "metrics.histograms"),
    *("code_used", "guards", "launch", "notebook_bar", "plan", "progress", "recorder", "resuming"),
)
# These hold one built-in choice or a few, and count only for the methods that use them.
OPTIONAL = (
    *("dparl_kit.model.prompts.dynamic", "dparl_kit.model.prompts.pools"),
    *("dparl_kit.training.retention.replay", "dparl_kit.training.retention.distillation"),
)
# The settings of training, which a method that trains nothing ignores.
TRAINING_SETTINGS = (
    *("epochs", "batch_size", "per_class", "lr", "weight_decay", "warmup", "blend"),
    *("min_crop", "flip", "recolour", "patch_share", "projector", "contrast"),
)


@dataclass(frozen=True)
class CodeUsed:
    own: dict[str, Code]  # by setting, for the choices that the user registered
    kit: dict[str, str]  # the digest of each module
    unread_settings: frozenset[str]

    @classmethod
    def of(cls, config: Config) -> "CodeUsed":
        choices = chosen(config)
        codes = {registry.setting: Code(registry[name]) for registry, name in choices.items()}
        own = {one.setting: codes[one.setting] for one, name in choices.items() if name not in one.built_in}

        unused = set(OPTIONAL).difference(*(code.kit_modules for code in codes.values()))
        kit = {name: digest for name, digest in kit_digests().items() if name not in unused}

        unread: set[str] = set()
        if not own and not edits_among(kit):  # other code may read any setting
            owned = set().union(*(reads for one in choices for reads in one.built_in.values()))
            unread = owned.difference(*(one.built_in[name] for one, name in choices.items()))
            if config.name in ("zero_shot", "whitened"):
                unread.update(TRAINING_SETTINGS)
        return cls(own, kit, frozenset(unread))

    @property
    def edits(self) -> dict[str, str]:
        return edits_among(self.kit)

    @property
    def changes(self) -> dict[str, str]:
        """All that is not the kit as released."""
        return {setting: code.digest for setting, code in self.own.items()} | self.edits

    @property
    def earlier_changes(self) -> dict[str, str]:
        """The same, as the fingerprints of releases up to 0.5 hold it."""
        return {setting: EarlierCode(code.root).digest for setting, code in self.own.items()} | self.edits

    def record(self) -> dict[str, object]:
        own = {setting: {"digest": code.digest, "text": code.text} for setting, code in self.own.items()}
        return {"own": own, "kit": self.kit, "edits": self.edits}


def kit_digests() -> dict[str, str]:
    """Of the code as it now stands in memory. `Config` counts for its defaults, which fingerprints leave out."""
    digests = {name: digest_of(import_module(name)) for name in _deciding_modules()}
    return digests | {Config.__module__: digest_of(Config)}


def edits_among(digests: dict[str, str]) -> dict[str, str]:
    release = _release()
    if release["version"] != __version__:  # there is nothing to compare with
        return {}
    return {name: digest for name, digest in digests.items() if release["kit"].get(name) != digest}


def seal() -> None:
    write_text(RELEASE, json.dumps({"version": __version__, "kit": kit_digests()}, indent=1) + "\n")


@cache
def _release() -> dict:
    return json.loads(RELEASE.read_text(encoding="utf-8"))


@cache
def _deciding_modules() -> list[str]:
    root = Path(__file__).parents[1]
    names = (".".join(file.relative_to(root).with_suffix("").parts) for file in root.rglob("[!_]*.py"))
    deciding = (name for name in names if name.startswith(DECIDING) and not name.endswith(NOT_DECIDING))
    return sorted(f"{root.name}.{name}" for name in deciding if name.replace(".", "").isidentifier())
