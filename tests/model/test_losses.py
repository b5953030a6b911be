"""The built-in losses against pytorch-metric-learning's, and against their definitions."""

import math

import pytest
import torch
from pytorch_metric_learning.losses import ArcFaceLoss, CosFaceLoss
from torch.nn import functional as F

import dparl_kit as dk
from dparl_kit.model.losses import CosFace


def head_of(classes, width=16, kind=dk.ArcFace, **settings):
    torch.manual_seed(0)
    head = kind(dk.Config(**settings), width)
    head.grow(classes)
    return head


@pytest.mark.parametrize(("scale", "margin"), [(32.0, 0.3), (64.0, 0.5), (8.0, 0.0)])
def test_arcface_equals_pytorch_metric_learnings(scale, margin):
    head, labels = head_of(7, scale=scale, margin=margin), torch.randint(7, (40,))
    theirs = ArcFaceLoss(7, 16, margin=margin, scale=scale)
    theirs.weight.data = head.prototypes.detach().clone()
    features = torch.randn(40, 16)
    features[:10] = 0.03 * features[:10] - F.normalize(head.prototypes.detach())[labels[:10]]  # past π − m
    features.requires_grad_()

    ours, expected = head(features, labels).mean(), theirs(features, labels)
    torch.testing.assert_close(ours, expected)
    their_gradients = torch.autograd.grad(expected, [features, theirs.weight])
    gradients = torch.autograd.grad(ours, [features, head.prototypes])
    torch.testing.assert_close(gradients, their_gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cosine", [1, -1])
def test_a_cosine_of_exactly_one_gives_a_finite_loss_and_gradients(cosine, dtype):
    head = head_of(4, width=4)
    head.prototypes.data = torch.eye(4)
    features = (cosine * torch.eye(4, dtype=dtype)).requires_grad_()
    losses = head(features, torch.arange(4))
    losses.sum().backward()
    assert losses.dtype == torch.float32
    assert all(tensor.isfinite().all() for tensor in (losses, features.grad, head.prototypes.grad))


def test_new_prototypes_are_small_and_all_of_them_train():
    head = head_of(100, width=64)
    old = head.prototypes.detach().clone()
    head.grow(200)
    assert torch.equal(head.prototypes[:100], old)
    assert head.prototypes[100:].std().item() == pytest.approx(0.01, rel=0.05)
    head(torch.randn(4, 64), torch.arange(100, 104)).sum().backward()
    assert (head.prototypes.grad.norm(dim=1) > 0).all()


@pytest.mark.parametrize("weight", [0.0, 0.01, 0.5, 1.0])
def test_an_absent_class_counts_for_its_weight_in_the_softmax(weight):
    torch.manual_seed(0)
    head, features, labels = (
        head_of(5, 8, scale=4, margin=0.2, absent_weight=weight),
        torch.randn(6, 8),
        torch.tensor([1, 3, 4, 4, 1, 3]),
    )
    head.before_stage(labels, labels.unique(), None)
    losses = head(features, labels)
    for loss, cosines, label in zip(losses.tolist(), head.cosines(features).tolist(), labels.tolist(), strict=True):
        own = math.exp(4 * math.cos(math.acos(cosines[label]) + 0.2))
        rivals = sum(math.exp(4 * cosines[c]) * (weight if c in (0, 2) else 1) for c in range(5) if c != label)
        assert loss == pytest.approx(-math.log(own / (own + rivals)), rel=1e-4)
    losses.sum().backward()
    assert head.prototypes.grad.isfinite().all()


def test_cosface_equals_pytorch_metric_learnings():
    head, theirs = head_of(7, kind=CosFace, scale=16, margin=0.2), CosFaceLoss(7, 16, margin=0.2, scale=16)
    theirs.weight.data = head.prototypes.detach().clone()
    features, labels = torch.randn(40, 16), torch.randint(7, (40,))
    torch.testing.assert_close(head(features, labels).mean(), theirs(features, labels))


def with_projector(labels, present):
    """A loss over five classes, about to train on a stage with these labels, and that stage's embeddings."""
    head = head_of(5, 8, CosFace, projector=True, prototypes="means", absent_weight=0)
    features = torch.randn(len(labels), 8)
    head.old_classes = min(labels)
    head.before_stage(torch.tensor(labels), torch.tensor(present), lambda: features)
    return head, features


def test_the_projector_adds_cosface_among_the_present_classes_behind_its_mlp():
    labels = [2, 3, 4] * 4
    head, features = with_projector(labels, present=[2, 3, 4])
    first, _, _, second = head.projector.mlp
    hidden = first(features)
    projected = second(((hidden - hidden.mean(dim=0)) / (hidden.var(dim=0, correction=0) + 1e-5).sqrt()).relu())
    theirs = CosFaceLoss(3, 8, margin=0.1, scale=16)
    theirs.weight.data = torch.stack([F.normalize(projected[row::3]).mean(dim=0) for row in range(3)])

    both = head(features, torch.tensor(labels))
    head.after_stage()
    added = both - head(features, torch.tensor(labels))
    torch.testing.assert_close(added.mean(), theirs(projected, torch.tensor(labels) - 2))
    assert list(head.state_dict()) == ["prototypes"]


@pytest.mark.parametrize(
    ("labels", "present", "batch"),
    [([4, 4, 4], [4], 3), ([4], [0, 1, 2, 3, 4], 1), ([3, 4, 4], [3, 4], 1)],
    ids=["one class", "one image beside replay", "a last batch of one"],
)
def test_the_projector_adds_nothing_where_it_has_nothing_to_compare(labels, present, batch):
    head, features = with_projector(labels, present)
    losses = head(features[:batch], torch.tensor(labels[:batch]))
    head.after_stage()
    assert torch.equal(losses, head(features[:batch], torch.tensor(labels[:batch])))
