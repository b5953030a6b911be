"""Getting a timm ViT with the right weights, or an error that says why not."""

import difflib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from zipfile import BadZipFile

import timm
import torch
from safetensors import SafetensorError
from timm.models.vision_transformer import Block, VisionTransformer, checkpoint_filter_fn

from dparl_kit.errors import UserError

UNREADABLE = (OSError, RuntimeError, ValueError, KeyError, EOFError, BadZipFile, UnpicklingError, SafetensorError)
_drawing = threading.RLock()  # torch has one generator for all threads, and the control panel trains in its own


@contextmanager
def drawing_from(seed: int) -> Iterator[None]:
    """Seed torch's CPU draws for a while, one thread at a time, and then give the caller's back."""
    if torch.empty(0).is_meta:  # only shapes are being made, so there is nothing to draw or to wait for
        yield
        return
    with _drawing, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def create_vit(name: str, image_size: int, weights: str | None = None, pretrained: bool = True) -> VisionTransformer:
    """A frozen ViT without its classifier. Without `weights` or `pretrained`, its weights are random but fixed."""
    _require_known(name, needs_tag=pretrained and weights is None)
    source = {}
    if weights is not None:
        source = {"file": weights, "custom_load": Path(weights).suffix == ".npz"}
    try:
        with drawing_from(0):
            vit = timm.create_model(
                name,
                pretrained=pretrained or weights is not None,
                pretrained_cfg_overlay=source,
                num_classes=0,
                img_size=image_size,
            )
        if weights is not None and not source["custom_load"] and isinstance(vit, VisionTransformer):
            _require_same_tensors(vit, weights)
    except TypeError as error:  # a network that has no `img_size`
        raise UserError(f"{name} is not one of timm's plain vision transformers.") from error
    except UNREADABLE as error:
        where = weights or "the Hugging Face hub; without a network, pass weights=<a local file>"
        raise UserError(f"Cannot load the weights of {name} from {where}: {str(error)[:300] or repr(error)}") from error
    if not isinstance(vit, VisionTransformer) or not all(type(block) is Block for block in vit.blocks):
        raise UserError(f"{name} is not one of timm's plain vision transformers, so it cannot take prefixes.")
    return vit.requires_grad_(False).eval()


def _require_same_tensors(vit: VisionTransformer, file: str) -> None:
    """When timm drops a classifier, it also lets missing and unknown tensors pass, and leaves random ones in place."""
    names = {name for name in checkpoint_filter_fn(timm.models.load_state_dict(file), vit) if name[:5] != "head."}
    if odd := sorted(names ^ vit.state_dict().keys()):
        raise ValueError(f"{len(odd)} tensors are only in the file or only in the model, such as {', '.join(odd[:3])}")


def _require_known(name: str, needs_tag: bool) -> None:
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        close = difflib.get_close_matches(name, timm.list_pretrained("*vit*"), n=3)
        raise UserError(f"timm has no model {name!r}." + (f" Close names: {', '.join(close)}." if close else ""))
    tagged = timm.list_pretrained(f"{architecture}.*")
    if name not in tagged and (tag or needs_tag):
        raise UserError(f"Name the weights of {architecture} with one of timm's tags: {', '.join(tagged)}.")
    # Weights trained with QuickGELU load into the plain model too, where they give other embeddings.
    quick = name.replace("_clip_", "_clip_quickgelu_")
    if quick != name and timm.list_pretrained(quick):
        raise UserError(f"{name} has the wrong activation for its weights. Use {quick}.")
