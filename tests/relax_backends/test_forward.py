"""Packed gradients against transformers run on one sequence at a time."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from gradients import Weighted, assert_same_gradient, packed_gradient, reference_gradient
from relax_backends import Policy, TorchTrainer, TrainerConfig
from relax_backends.kernels.cuda.block_lists import block_lists, in_pieces
from relax_backends.model.prefix_tree import PrefixTree
from relax_backends.trainer import head
from relax_core import AlgorithmConfig
from relax_core.algorithms.objective import StepLoss
from tiny_models import FAMILIES, VOCAB_SIZE, reference_log_probs, shared_reference


@pytest.fixture
def forest(sample_of):
    """A fork, a duplicate, a prefix of another sample, holes, a second root, and more nodes than a tile."""
    random = np.random.default_rng(0)
    prompt, first, second = (random.integers(VOCAB_SIZE, size=size).tolist() for size in (30, 70, 60))
    return [
        sample_of(prompt, first),
        sample_of([3], [4]),
        sample_of(prompt, first[:20] + second, holes=[33, 34, 60, -1]),
        sample_of(prompt, first[:9]),
        sample_of(prompt[:11], second[:15]),
        sample_of(prompt, first[:9]),
        sample_of(prompt + first[:5], first[5:12]),
    ]


@pytest.mark.parametrize("family", [*FAMILIES, "gemma2", "mamba"])
def test_forward_gradient_equals_the_unpacked_one(spec_of, device, forest, family, monkeypatch):
    monkeypatch.setattr(head, "chunk_rows", lambda *_: 37)
    samples = forest[3:] if family == "mamba" else forest
    spec, loss = spec_of(family, device=device), Weighted(samples)
    policy, expected = Policy(spec, trainable=True), reference_gradient(spec, samples, loss)
    assert_same_gradient(packed_gradient(policy, samples, loss), expected)
    recomputed = packed_gradient(policy, samples, loss, gradient_checkpointing=True, max_tokens_per_gpu=50)
    assert_same_gradient(recomputed, expected)


@pytest.mark.parametrize(("on_log_probs", "on_entropy"), [(1, 0), (0, 1)])
def test_forward_gradient_of_each_output_alone(spec_of, forest, on_log_probs, on_entropy):
    spec, loss = spec_of(tie_word_embeddings=True), Weighted(forest, 1.4, on_log_probs, on_entropy)
    actual = packed_gradient(Policy(spec, trainable=True), forest, loss)
    assert_same_gradient(actual, reference_gradient(spec, forest, loss))


def test_forward_bfloat16_gradient_is_near_the_float32_one(spec_of, device, forest):
    spec, loss = spec_of(device=device, dtype="bfloat16", tie_word_embeddings=True), Weighted(forest)
    actual = packed_gradient(Policy(spec, trainable=True), forest, loss, micro_batch_size=3)
    assert {gradient.dtype for gradient in actual.values()} == {torch.float32}
    assert_same_gradient(actual, reference_gradient(spec, forest, loss), tolerance=0.15)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "gspo", "sapo"])
def test_forward_accumulation_gives_one_gradient_for_every_loss(spec_of, sample_of, algorithm, per_token):
    spec, random, samples = spec_of(), np.random.default_rng(0), []
    for index, length in enumerate([1, 3, 50, 7]):
        sample = sample_of([5, 6, 7], random.integers(VOCAB_SIZE, size=length), trajectory_id=index)
        current = reference_log_probs(shared_reference(Path(spec.name)), sample.tokens, 0.8)[0].tolist()
        # Off-policy, so that some ratios are clipped.
        sample.log_probs, sample.ref_log_probs = np.float32(random.normal([0, *current], 0.2, (2, length + 3)))
        sample.reward, sample.advantages = 1.0, np.float32(sample.loss_mask * (index - 1.5))
        samples.append(sample)
    config = AlgorithmConfig(
        advantage_estimator=algorithm, calculate_per_token_loss=per_token, kl_loss_coef=0.1, entropy_coef=0.05
    )
    loss, policy = StepLoss(samples, config, 0.8), Policy(spec, trainable=True)
    expected = reference_gradient(spec, samples, loss)
    for size in (1, 2, 4):
        assert_same_gradient(packed_gradient(policy, samples, loss, micro_batch_size=size), expected)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_forward_checkpointing_recomputes_each_layer_once(spec_of, forest, family):
    policy, calls = Policy(spec_of(family), trainable=True), []
    for name, module in policy.module.named_modules():
        if name.endswith(".mlp"):
            module.register_forward_pre_hook(lambda *_: calls.append(1))
    # The third trainer finds the policy as a restarted actor would.
    for checkpointing, expected in [(False, 2), (True, 4), (True, 4)]:
        calls.clear()
        packed_gradient(policy, forest[:1], Weighted(forest), gradient_checkpointing=checkpointing)
        assert len(calls) == expected


def test_forward_computes_each_prefix_once(spec_of, forest, watch_tokens):
    policy = Policy(spec_of(), trainable=True)
    passes = watch_tokens(policy)
    packed_gradient(policy, forest, Weighted(forest))
    prefixes = {tuple(s.tokens[:end]) for s in forest for end in range(1, np.flatnonzero(s.loss_mask)[-1] + 1)}
    assert passes == [len(prefixes)]
    assert len(prefixes) > 128


def test_forward_refuses_to_train_a_first_token(spec_of, sample_of):
    trainer = TorchTrainer(Policy(spec_of(), trainable=True), TrainerConfig())
    with pytest.raises(ValueError, match="first token"):
        trainer.log_probs([sample_of([], [4, 5])], 1.0)


@pytest.fixture
def instructed(sample_of):
    """Three questions after one long instruction, each with four responses, and a sample that shares nothing."""
    random = np.random.default_rng(1)
    draw = lambda size: random.integers(VOCAB_SIZE, size=size).tolist()  # noqa: E731
    instruction = draw(70)
    prompts = [[*instruction, question, *draw(size)] for question, size in enumerate((15, 2, 20))]
    return [sample_of(prompt, draw(size)) for prompt in prompts for size in (12, 1, 14, 9)] + [sample_of([3], [4, 5])]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_forward_gradient_through_shared_prefixes_equals_the_unpacked_one(
    spec_of, device, instructed, family, checkpointing
):
    spec, loss = spec_of(family, device=device), Weighted(instructed)
    settings = {"max_tokens_per_gpu": 48, "gradient_checkpointing": checkpointing}
    actual = packed_gradient(Policy(spec, trainable=True), instructed, loss, **settings)
    assert_same_gradient(actual, reference_gradient(spec, instructed, loss))


def test_forward_computes_a_prompt_longer_than_the_budget_once(spec_of, instructed, watch_tokens):
    policy = Policy(spec_of(), trainable=True)
    passes = watch_tokens(policy)
    packed_gradient(policy, instructed, Weighted(instructed), max_tokens_per_gpu=48)
    nodes = len({tuple(s.tokens[:end]) for s in instructed for end in range(1, len(s.tokens))})
    assert nodes <= sum(passes) < nodes + len(instructed)
    assert sorted(passes)[-2] <= 48


def test_forward_leaves_the_padding_row_without_a_lookup_gradient(spec_of, sample_of):
    spec, samples = spec_of(pad_token_id=7), [sample_of([5, 7, 5], [7, 9])]
    loss = Weighted(samples)
    actual = packed_gradient(Policy(spec, trainable=True), samples, loss)
    assert_same_gradient(actual, reference_gradient(spec, samples, loss))
    assert not actual["model.embed_tokens.weight"][7].any()


@pytest.mark.parametrize(("first", "window"), [(0, 0), (21, 0), (0, 20)])
@pytest.mark.parametrize("by_keys", [False, True])
def test_block_lists_cover_exactly_the_ancestors(instructed, first, window, by_keys):
    tree = PrefixTree([sample.tokens for sample in instructed[:-1]])
    size = len(tree) // 8 * 8
    sees = np.zeros((len(tree), len(tree)), dtype=bool)
    for path in tree.paths:
        sees[np.ix_(path, path)] |= np.triu(np.tri(len(path), dtype=bool), 1 - (window or 999))
    queries = np.arange(first, size)[::2][: (size - first) // 16 * 8]
    listed, offsets = block_lists(replace(tree.mask(queries, window), ends=tree.end[:size]), 8, 4, 0, by_keys=by_keys)
    tiles = sees[queries, :size].reshape(-1, 8, size // 4, 4)
    for index, blocks in enumerate(tiles.transpose(2, 3, 0, 1) if by_keys else tiles):
        whole, partial = (listed[offsets[2 * index + kind] : offsets[2 * index + kind + 1]] for kind in (0, 1))
        assert whole.tolist() == np.flatnonzero(blocks.all(axis=(0, 2))).tolist()
        assert sorted([*whole, *partial]) == np.flatnonzero(blocks.any(axis=(0, 2))).tolist()


def test_pieces_cover_each_list_once_and_none_is_long():
    lengths = np.array([[0, 0], [3, 2], [40, 0], [10, 30], [0, 17], [16, 0]])
    offsets = np.concatenate([[0], lengths.cumsum()])
    table, further = in_pieces(offsets, key_heads=2)
    assert (table[:, 3] - table[:, 1]).max() == 16
    assert table[:6, 0].tolist() == list(range(6))
    others = {block: range(first, last) for block, first, last in further}
    for block in range(6):
        own = table[[block, *others.get(block, ())]]
        assert own.tolist() == table[table[:, 0] == block].tolist()
        for masked in (0, 1):
            entries = [entry for piece in own for entry in range(*piece[1 + masked : 3 + masked])]
            assert entries == list(range(*offsets[2 * block + masked :][:2]))
