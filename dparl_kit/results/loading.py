"""A trained or pretrained model, ready to embed images."""

import hashlib
import json
import os
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib import import_module

import numpy as np
import torch

from dparl_kit.code import EARLIER_RELEASES, Code, EarlierCode, digest_of, was_stored_as
from dparl_kit.config import Config
from dparl_kit.data.batches import as_floats, prefetched, to_device
from dparl_kit.data.cache import CachedImages, scoring_pixels
from dparl_kit.data.table import Data, list_photos
from dparl_kit.errors import UserError, require_one_of
from dparl_kit.model.hardware import Hardware, embedding_batch, explaining_memory
from dparl_kit.model.losses import LOSSES
from dparl_kit.model.network import Network
from dparl_kit.model.prompts import PROMPTS
from dparl_kit.model.tuning import TUNINGS
from dparl_kit.registry import Registry
from dparl_kit.results.checkpoints import restore
from dparl_kit.results.fingerprint import format_1_weights
from dparl_kit.results.run import Run
from dparl_kit.storage import relocate

# The whole picture at 252 pixels has as much detail as the usual central crop at 224.
UNTRAINED = {"backbone": "vit_small_patch14_dinov2.lvd142m", "image_size": 252}
PRETRAINED_SETTINGS = (
    *("weights", "pretrained", "image_size", "fit", "test_crop"),
    *("device", "precision", "compile", "accumulate"),
)


class Model:
    """One stage of a run, from `dk.load`, or a backbone that has no run, from `dk.pretrained`."""

    def __init__(self, run: Run | None, network: Network) -> None:
        self.run = run
        self.network = network
        self.config = network.config
        self.stage = network.stage
        self.dimension = network.dimension
        self._merged: tuple[list[int], Network] | None = None

    def __repr__(self) -> str:
        if self.run is None:
            return f"Model({self.config.backbone}, pretrained)"
        return f"Model({self.run.path.name}, stage {self.stage})"

    def embed(self, images: Data) -> np.ndarray:
        """Float32 unit rows, in the order given, for paths, folders, tables, or pictures in memory."""
        return self.embed_cached(scoring_pixels(list_photos(images), self.config))

    def batches(self, images: Data) -> Iterator[np.ndarray]:
        """The same rows, a batch at a time. No image is cached, and the unreadable ones are all named in one error."""
        return self._batches(scoring_pixels(list_photos(images), self.config))

    def embed_cached(self, pixels: CachedImages) -> np.ndarray:
        embeddings, start = np.empty((len(pixels), self.dimension), np.float32), 0
        for batch in self._batches(pixels):
            embeddings[start : start + len(batch)] = batch
            start += len(batch)
        return embeddings

    def _batches(self, pixels: CachedImages) -> Iterator[np.ndarray]:
        device, network = self.network.device, self._fast_network()
        for chunk in prefetched(pixels.chunks(embedding_batch(device, self.config))):
            with torch.no_grad(), explaining_memory("Load the model with accumulate=4, or with device='cpu'."):
                embeddings = network.embed(as_floats(to_device(chunk["pixels"], device))).cpu()
            if not embeddings.isfinite().all():
                raise UserError(f"{self} gives embeddings that are not finite.")
            yield embeddings.numpy()

    def _fast_network(self) -> Network:
        """The network with its LoRA merged, made again if its weights have since been changed."""
        versions = [weight._version for weight in self.network.parameters()]
        if self._merged is None or self._merged[0] != versions:
            self._merged = (versions, self.network.merged())
        return self._merged[1]

    @cached_property
    def identity(self) -> str:
        """Equal for two models only if they embed alike, wherever their runs lie. Stored galleries rely on it."""
        config = self.config
        weights = self.run.record["weights"] if self.run else self.network.weights_digests
        shape = [config.backbone, config.pretrained, config.image_size, config.test_crop, weights]
        state = self.network.learned_state() if self.stage else {}
        if self.stage:
            shape += [config.choices.prompts, config.generator_names, config.prefix_position]
        code: object
        if self.run is None:
            code = [config.fit, {}, {}]
        elif self.run.record["format"] == 1:
            code = self.run.record["prompt_code"]
        else:
            own = self.run.record["code"]["own"]
            own = {name: own[name]["digest"] for name in own if name in ("prompts", "tuning")}
            code = [config.fit, own, _model_edits(self.run)]
            state = {name: tensor for name, tensor in state.items() if not name.startswith("loss.")}
        digest = hashlib.sha256(json.dumps([shape, code]).encode())
        for name in sorted(state):
            digest.update(state[name].cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]


def load(
    run: str | os.PathLike[str] | Run,
    stage: int | None = None,
    *,
    device: str = "auto",
    precision: str | None = None,
    compile: bool = False,
    accumulate: int = 1,
    weights: str | os.PathLike[str] | None = None,
    generator_weights: Iterable[str] | None = None,
) -> Model:
    """The model after `stage`: by default the last that was trained, and with 0 the pretrained backbone alone.

    It computes in the precision that the run was scored in, where the hardware has it, and otherwise in float32;
    `precision` overrides that. `weights` is a local file of the run's frozen weights.
    """
    run = Run(run)
    if stage is None and not run.last_stage:
        raise UserError(f"{run.path} has no finished stage yet.")
    stage = run.last_stage if stage is None else stage
    if stage not in (0, *run.saved_stages):
        raise UserError(f"{run.path} has no checkpoint of stage {stage!r}. It has the stages {[0, *run.saved_stages]}.")
    config = with_moved_weights(run)
    config = config.replace(
        stages=run.record["first_stages"],
        device=device,
        precision=precision or ("float32" if run.record["precision"] == "float32" else "auto"),
        compile=compile,
        accumulate=accumulate,
        weights=weights or config.weights,
        generator_weights=generator_weights or config.generator_weights,
    )
    hardware = Hardware.choose(config)

    require_same_code(run)
    has_loss = config.loss in LOSSES.choices and _has_same_code(run, LOSSES, config.loss)
    network = Network(config, with_loss=has_loss)
    require_same_weights(run, config, network.weights_digests)
    restore(network, run, int(stage))
    return Model(run, network.place(hardware.device, hardware.dtype, hardware.compiled))


def pretrained(backbone: str | None = None, **settings: object) -> Model:
    """A model that needs no run and no labels: a pretrained backbone, by default the one that searches best untrained.

    `settings` are those that such a model reads, such as `image_size`, `fit`, `weights` and `device`.
    """
    for name in settings:
        require_one_of("setting for a pretrained model", name, PRETRAINED_SETTINGS)
    given = {name: value for name, value in (settings | {"backbone": backbone}).items() if value is not None}
    if given.get("backbone", UNTRAINED["backbone"]) == UNTRAINED["backbone"]:  # others may take only the usual size
        given = UNTRAINED | given
    config = Config(method="zero_shot", fit="squash", test_crop=1, compile=False).replace(**given)
    hardware = Hardware.choose(config)
    return Model(None, Network(config, with_loss=False).place(hardware.device, hardware.dtype, hardware.compiled))


def with_moved_weights(run: Run) -> Config:
    """The run's settings, with any weights files that moved along with its folder in their new places."""
    config = run.config

    def moved(file: str) -> str:
        return file if os.path.exists(file) else relocate(file, config.out, run.path.parent)  # noqa: PTH110

    return config.replace(
        weights=config.weights and moved(config.weights), generator_weights=list(map(moved, config.generator_weights))
    )


def require_same_weights(run: Run, config: Config, digests: list[str]) -> None:
    """A checkpoint means something only beside the frozen weights that it was trained on."""
    if run.record["format"] == 1:
        digests = format_1_weights(_with_recorded_files(config, run.config))
    if digests != run.record["weights"]:
        files = [file for file in (config.weights, *config.generator_weights) if file]
        source = " and ".join(files) or f"those that the hub now has for {config.backbone}"
        raise UserError(f"{run.path} was trained on other weights than {source}. Give the earlier ones as weights=.")


def _with_recorded_files(config: Config, trained: Config) -> Config:
    """Format 1 kept no digest of weights from the hub, so a file that stands in for those is taken on trust."""
    if trained.pretrained and not trained.weights:
        config = config.replace(weights=None)
    if trained.pretrained and not trained.generator_weights:
        config = config.replace(generator_weights=())
    return config


def require_same_code(run: Run) -> None:
    """And beside the code that turns it into embeddings."""
    choices = run.config.choices
    chosen: dict[Registry, str] = {PROMPTS: choices.prompts, TUNINGS: choices.tuning}
    for registry, name in chosen.items():
        if _has_same_code(run, registry, name):
            continue
        if Code(registry[name]).depends_on_python and not _has_same_python(run):
            raise UserError(
                f"Part of {registry.setting}={name!r} has no source, as with exec, so it cannot be compared with the "
                f"code that {run.path} was trained with. Open it with Python {run.record['versions']['python']}."
            )
        raise UserError(
            f"The code of {registry.setting}={name!r} has changed since {run.path} was trained. "
            "Register it as it was then: run.json has a copy."
        )
    if changed := [name for name, digest in _model_edits(run).items() if digest_of(import_module(name)) != digest]:
        raise UserError(f"{run.path} was trained with an edit or a patch of {', '.join(changed)}. Make it again first.")


def _has_same_code(run: Run, registry: Registry, name: str) -> bool:
    if run.record["format"] == 1:
        if name in registry.built_in:
            return True
        return all(piece.text in run.record["prompt_code"] for piece in EarlierCode(registry[name]).pieces)
    stored = run.record["code"]["own"].get(registry.setting)
    if stored is None:
        return True
    if run.record["versions"]["dparl_kit"].startswith(EARLIER_RELEASES):
        return was_stored_as(registry[name], stored, same_python=_has_same_python(run))
    return digest_of(registry[name]) == stored["digest"]


def _has_same_python(run: Run) -> bool:
    return run.record["versions"]["python"].startswith(f"{sysconfig.get_python_version()}.")


def _model_edits(run: Run) -> dict[str, str]:
    """The kit's modules that decide an embedding and were edited when the run was trained, with their digests."""
    edits = run.record.get("code", {}).get("edits", {})
    return {name: digest for name, digest in edits.items() if ".model." in name and not name.endswith(".losses")}
