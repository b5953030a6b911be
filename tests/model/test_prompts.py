"""Each prompt source against a slow loop written from its definition."""

import pytest
import torch
from torch.nn import functional as F

import dparl_kit as dk
from dparl_kit.model.prompts import L2P, CodaPrompt, DualPrompt, DynamicPrompts, StaticPrompts, queue_history

WIDTH, QUERY_WIDTH, BLOCKS = 12, 16, 5


def source_at(kind, stage, **settings):
    torch.manual_seed(0)
    source = kind(dk.Config(**{"rank": 4, "components": 3} | settings), WIDTH, [QUERY_WIDTH]).eval()
    for number in range(1, stage + 1):
        source.start_stage(number)
    return source


@pytest.fixture
def queries():
    return torch.randn(7, QUERY_WIDTH, generator=torch.Generator().manual_seed(1))


def cosine(one, other):
    return one @ other / (one.norm() * other.norm())


def test_the_mapping_is_two_linear_layers_and_a_norm_with_a_small_gain(queries):
    source = source_at(DynamicPrompts, 1)
    for query, prefixes in zip(queries, source(queries), strict=True):
        rows = (source.up.weight @ source.down.weight @ query).view(BLOCKS, 8, WIDTH)
        spread = (rows.var(dim=2, correction=0, keepdim=True) + 1e-5).sqrt()
        torch.testing.assert_close(prefixes, 0.4 * (rows - rows.mean(dim=2, keepdim=True)) / spread)


def test_the_static_prefix_ignores_the_image(queries):
    prefixes = source_at(StaticPrompts, 1)(queries)
    assert prefixes.shape == (7, BLOCKS, 8, WIDTH)
    assert len(prefixes.unique(dim=0)) == 1


def test_l2p_takes_the_five_best_keys_of_each_image_and_pulls_them_closer(queries):
    source = source_at(L2P, 2, key_weight=0.5)
    for query, prefixes, penalty in zip(queries, source(queries), source.penalty(queries), strict=True):
        distance = 0
        for block in range(BLOCKS):
            keys, pool = source.keys[:, block], source.prompts[:, block]
            best = sorted(range(30), key=lambda index: -cosine(query, keys[index]))[:5]
            expected = [pool[index, :10] for index in best] + [pool[index, 10:] for index in best]
            assert torch.equal(prefixes[block], torch.cat(expected))
            distance += sum(1 - cosine(query, keys[index]) for index in best)
        torch.testing.assert_close(penalty, 0.5 * distance)


@pytest.mark.parametrize("training", [True, False], ids=["training", "testing"])
def test_dualprompt_trains_the_stages_expert_and_tests_with_the_best_one(queries, training):
    source = source_at(DualPrompt, 4).train(training)
    keys, experts, blocks = source.keys(), source.experts(), source(queries)
    assert [block.shape[1] for block in blocks] == [6, 6, 20, 20, 20]
    for image, query in enumerate(queries):
        assert all(torch.equal(blocks[block][image], source.shared[block]) for block in range(2))
        for block in range(3):
            best = max(range(4), key=lambda stage: cosine(query, keys[stage, block]))
            assert torch.equal(blocks[2 + block][image], experts[3 if training else best, block])
        torch.testing.assert_close(source.penalty(queries)[image], sum(1 - cosine(query, key) for key in keys[3]))


def test_coda_weights_its_components_by_a_cosine_with_no_softmax(queries):
    source = source_at(CodaPrompt, 3)
    for weight in source.parameters():  # as after training, when nothing has unit length
        weight.data += torch.randn_like(weight)
    components = list(zip(source.keys(), source.attention(), source.prompts(), strict=True))
    assert len(components) == 9
    for query, prefixes in zip(queries, source(queries), strict=True):
        for block in range(BLOCKS):
            expected = sum(cosine(query * a[block], key[block]) * prompt[block] for key, a, prompt in components)
            torch.testing.assert_close(prefixes[block], expected)


def test_codas_new_components_are_orthonormal_to_the_trained_ones():
    source = source_at(CodaPrompt, 1)
    for weight in source.parameters():
        weight.data += torch.randn_like(weight)
    source.start_stage(2)
    for stack in (source.keys, source.attention, source.prompts):
        products = torch.einsum("nbw,pbw->bnp", stack.newest.flatten(2), stack().flatten(2))
        torch.testing.assert_close(products, F.pad(torch.eye(3), (3, 0)).expand(BLOCKS, 3, 6))


def test_coda_adds_unit_components_even_when_no_orthogonal_direction_is_left():
    keys = source_at(CodaPrompt, 2, components=QUERY_WIDTH + 5).keys()
    torch.testing.assert_close(keys.norm(dim=2), torch.ones(2 * (QUERY_WIDTH + 5), BLOCKS))


@pytest.mark.parametrize(("stages", "components"), [(1, 100), (3, 33), (10, 10), (100, 1), (200, 1)])
def test_codas_hundred_components_are_shared_among_the_stages(stages, components):
    assert CodaPrompt(dk.Config(stages=stages), WIDTH, [QUERY_WIDTH]).components == components


@pytest.mark.parametrize(
    ("size", "order", "queues"),
    [
        (3, "fifo", [[1], [1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 5]]),
        (3, "filo", [[1], [1, 2], [1, 2, 3], [1, 2, 4], [1, 2, 5]]),
        (1, "random", [[1], [2], [3], [4], [5]]),
        (100, "fifo", [[1], [1, 2], [1, 2, 3], [1, 2, 3, 4], [1, 2, 3, 4, 5]]),
        (0, "fifo", [[], [], [], [], []]),
    ],
)
def test_the_queue_fills_without_padding_and_then_evicts(size, order, queues):
    assert queue_history(dk.Config(queue_size=size, queue_order=order), 5)[1:] == queues


def test_a_random_queue_evicts_any_frozen_token_and_never_the_new_one():
    fourth = {tuple(queue_history(dk.Config(queue_size=3, queue_order="random", seed=n), 4)[4]) for n in range(30)}
    assert fourth == {(2, 3, 4), (1, 3, 4), (1, 2, 4)}


@pytest.mark.parametrize("order", ["fifo", "filo", "random"])
def test_the_queue_holds_the_tokens_as_their_stages_left_them(order):
    source, trained = source_at(DynamicPrompts, 0, queue_size=3, queue_order=order), {}
    for stage, members in enumerate(queue_history(source.config, 8)[1:], 1):
        source.start_stage(stage)
        (token,) = source.queues.parameters()
        assert 0.005 < token.std() < 0.04
        trained[stage] = token.data.add_(stage).clone()
        assert torch.equal(source.stage_tokens()[0], torch.cat([trained[member] for member in members]))


def test_a_queue_of_size_zero_has_no_tokens():
    assert source_at(DynamicPrompts, 2, queue_size=0).stage_tokens() is None
