"""The replay memory and the teacher."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import TINY
from outcomes import learned, train
from scipy.stats import chisquare

import dparl_kit as dk
from dparl_kit.data.batches import Examples
from dparl_kit.model.network import Network


def memory_after(sizes, **settings):
    config, state = dk.Config(**settings), {}
    for number, numbers in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), 1):
        replay, stage = dk.Replay(config), Numbers(number, numbers)
        replay.state = state
        replay.before_stage(SimpleNamespace(classes={}), stage)
        replay.after_stage(None, stage)
        state = replay.state
    return SimpleNamespace(**{name: tensor.numpy() for name, tensor in state.items()})


class Numbers:
    """A stage whose images' pixels, aspects and labels are their numbers."""

    def __init__(self, number, numbers):
        self.number, self.batch_size, self.present_classes = number, 8, set()
        self.examples = Examples(torch.tensor(numbers), numbers, torch.tensor(numbers))
        self.take = self.examples.take

    def __len__(self):
        return len(self.examples.labels)


def test_the_memory_keeps_everything_until_it_is_full():
    assert sorted(memory_after([3, 4], memory_size=10).labels) == list(range(7))


def test_every_image_is_equally_likely_to_be_in_the_memory():
    counts = np.zeros(30)
    for seed in range(400):
        memory = memory_after([3, 14, 1, 12], memory_size=5, seed=seed)
        assert memory.pixels.tolist() == memory.aspects.tolist() == memory.labels.tolist()
        assert len(set(memory.labels)) == 5
        counts[memory.labels] += 1
    assert chisquare(counts).pvalue > 0.01


def test_the_teacher_stays_as_it_was_and_distils_over_the_old_classes():
    torch.manual_seed(0)
    student, pixels = Network(dk.Config(**TINY, method="lwf")), torch.rand(4, 3, 32, 32)
    student.start_stage(["a", "b", "c"])
    teacher = dk.Distillation(student.config)
    teacher.before_stage(student, SimpleNamespace(number=2))
    taught = (16 * student.loss.cosines(student(pixels)).detach() / 2).softmax(dim=1)
    student.start_stage(["d", "e"])
    for weight in student.parameters():
        weight.data += 0.02 * torch.randn_like(weight)

    features = student(pixels)
    answered = (16 * student.loss.cosines(features)[:, :3] / 2).softmax(dim=1)
    expected = 2**2 * (taught * (taught / answered).log()).sum(dim=1)
    torch.testing.assert_close(teacher.penalty(student, pixels, features, None), expected)


@pytest.mark.parametrize("method", ["er", "lwf"])
@pytest.mark.slow
def test_retention_begins_at_the_second_stage(tiny, method):
    config = tiny.replace(stages=2, tuning="lora")
    retaining, plain = train(config, method=method), train(config, method="finetune")
    same = [torch.equal(*(learned(run, stage)["loss.prototypes"] for run in (retaining, plain))) for stage in (1, 2)]
    assert same == [True, False]


def test_replayed_images_fill_half_of_each_batch(tiny):
    def note(module, given):
        if isinstance(module, dk.Loss):
            batches.append(given[1].tolist())

    batches = []
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        train(tiny, method="er")
    assert [len(labels) for labels in batches] == [8, 4] + [8] * 6
    for step, labels in enumerate(batches[2:]):
        first_new = 2 if step < 3 else 4
        assert [label >= first_new for label in labels] == [True] * 4 + [False] * 4
