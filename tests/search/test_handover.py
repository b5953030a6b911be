"""A search with no run, and a gallery that goes to a machine without a network."""

import json
import shutil

import pytest
import timm
import torch
from conftest import TINY, write_classes
from safetensors.torch import save_file
from shop import contents, train

import dparl_kit as dk

pytest_plugins = ["shop"]
pytestmark = pytest.mark.slow


@pytest.fixture
def hub(monkeypatch):
    """The tensors that the hub serves for every model. Clearing them takes the network away."""
    torch.manual_seed(1)
    tensors = dict(timm.create_model(TINY["backbone"]).state_dict())

    def download(*arguments, **settings):
        if not tensors:
            raise OSError("no network")
        return dict(tensors)

    monkeypatch.setattr(timm.models, "load_state_dict_from_hf", download)
    return tensors


def test_a_folder_alone_is_searched_by_a_pretrained_backbone(hub, products, tmp_path, dparl):
    file, photo, backbone = tmp_path / "shop", products / "class001" / "0.png", f"backbone={TINY['backbone']}"
    assert json.loads(dparl("gallery", "build", file, photo.parent, backbone))["images"] == 6
    for words in ([file, photo], [photo.parent, photo, backbone]):
        assert json.loads(dparl("search", *words, "k=1"))["path"] == str(photo)
    with pytest.raises(dk.UserError, match="another model"):
        dk.Gallery.load(file, dk.pretrained(TINY["backbone"], fit="pad"))
    with pytest.raises(dk.UserError, match="'epochs'"):
        dk.pretrained(epochs=2)


def test_only_the_default_backbone_reads_a_larger_picture():
    default = dk.pretrained(pretrained=False).config
    named, other = (dk.pretrained(name, pretrained=False).config for name in (default.backbone, TINY["backbone"]))
    assert (default.image_size, named.image_size, other.image_size) == (252, 252, 224)


def test_a_pretrained_model_is_a_runs_stage_0(model, untrained, products):
    backbone = dk.load(model.run, 0)
    assert untrained.identity == backbone.identity
    assert untrained.embed(products / "class000") == pytest.approx(backbone.embed(products / "class000"))


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_packed_gallery_searches_offline_wherever_it_goes(hub, products, tmp_path, dparl, is_trained):
    mine, photo = tmp_path / "mine", products / "class001" / "0.png"
    if is_trained:
        model = dk.load(train(products, mine / "runs", pretrained=True, stages=1))
    else:
        model = dk.pretrained(TINY["backbone"], image_size=32)
    gallery = dk.Gallery.build(model, products)
    gallery.save(mine / "shop")
    dparl("gallery", "pack", mine / "shop", mine / "parcel")
    with pytest.raises(dk.UserError, match="not an empty folder"):
        gallery.pack(mine / "parcel")

    theirs = (mine / "parcel").rename(tmp_path / "theirs")
    shutil.rmtree(mine)
    hub.clear()
    received = dk.Gallery.load(theirs / "catalogue.gallery")
    assert contents(received) == contents(gallery) and received.search(photo).equals(gallery.search(photo))
    if is_trained:
        assert dk.learn(received.model.run, write_classes(tmp_path / "march", [20, 21]), progress=False).finished


def test_the_advice_to_give_weights_can_be_followed(hub, products, tmp_path, dparl):
    run = train(products, tmp_path / "runs", pretrained=True, stages=1)
    dk.Gallery.build(run, products).save(tmp_path / "shop")
    save_file(hub, tmp_path / "right.safetensors")
    save_file({name: tensor + 1 for name, tensor in hub.items()}, tmp_path / "wrong.safetensors")
    hub.clear()
    photo = products / "class001" / "0.png"
    with pytest.raises(dk.UserError, match="weights="):
        dk.Gallery.load(tmp_path / "shop").search(photo)
    with pytest.raises(dk.UserError, match="other weights"):
        dk.Gallery.load(tmp_path / "shop", weights=tmp_path / "wrong.safetensors").search(photo)
    found = dparl("search", tmp_path / "shop", photo, "k=1", f"weights={tmp_path / 'right.safetensors'}")
    assert json.loads(found)["path"] == str(photo)

    record = run.record | {"format": 1, "weights": [], "prompt_code": ""}  # which knew nothing of the hub's weights
    (run.path / "run.json").write_text(json.dumps(record))
    assert dk.load(run.path, weights=tmp_path / "right.safetensors").stage == 1
