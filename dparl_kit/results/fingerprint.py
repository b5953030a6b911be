"""The fingerprint that names a run. It covers all that decides the result, and nothing else."""

import glob
import hashlib
import json
import re
from collections.abc import Collection
from pathlib import Path

from dparl_kit.config import LOGISTICS, Config
from dparl_kit.data.cache import digests
from dparl_kit.data.split import Split

# A fingerprint leaves out each setting that has its first default, so that a release that adds a setting still finds
# earlier runs. Where a default changes, its first value goes here: otherwise those runs would pass for the new one's.
FIRST_DEFAULTS = Config(gain=0.1, scale=32, margin=0.3).settings


def fingerprint(config: Config, split: Split, unread: Collection[str], **facts: object) -> str:
    """`unread` lists the settings that the method ignores. `facts` are the weights, the code and the like.

    What a setting stands for takes its place: content for a path, and the outcome for `auto` or `None`.
    """
    config = config.replace(whiten=config.whitens)
    settings = {name: value for name, value in config.settings.items() if value != FIRST_DEFAULTS[name]}
    settings = {name: value for name, value in settings.items() if name not in (*LOGISTICS, *unread, "labels")}
    settings |= config.choices._asdict() | facts
    settings["method"] = config.name
    settings["generator_weights"] = None
    settings["data"] = [table.drop(columns="path").to_csv(lineterminator="\n") for table in (split.train, split.test)]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def format_1_weights(config: Config) -> list[str]:
    """Format 1 knew local weights by their files' bytes, and the hub's not at all."""
    config = config.with_full_paths()
    return digests([file for file in (config.weights, *config.generator_weights) if file])


def run_folder(config: Config, fingerprint: str) -> Path:
    """Where that run is, or would be. Its data may have had another name, but a copy named otherwise is not the run."""
    out = Path(config.out).expanduser().absolute()
    data = re.sub(r"[^\w+]+", "_", config.data_name)[:40]
    ending = f"seed{config.seed}-{fingerprint}"
    folder = out / f"{config.name}-{data}-{ending}"
    if folder.exists():
        return folder
    others = out.glob(f"{glob.escape(config.name)}-*-{ending}")
    return min((other for other in others if other.name.count("-") == 3), default=folder)
