"""The weight mapping, which is arithmetic on names and shapes and so needs no Megatron."""

from dataclasses import replace
from itertools import combinations

import pytest
import torch

from relax_backends import ModelConfig, inspect_model
from relax_backends.megatron.families import FAMILIES, unsupported_reason
from relax_backends.megatron.pretrained import Pretrained
from relax_backends.megatron.shards import GroupRank, Shard, WeightMapper, load_shards, slice_shards
from relax_core import InputError


def spec_in(folder):
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu"))


@pytest.fixture
def mapper(tiny_model):
    second = GroupRank(1, 2)
    return WeightMapper(
        rules=FAMILIES["qwen3_moe"],
        shapes=Pretrained(spec_in(tiny_model("qwen3_moe"))).shapes,
        key_value_heads=2,
        first_layer=1,
        tensor=second,
        expert=second,
        expert_tensor=second,
    )


@pytest.mark.parametrize(
    ("fused", "plain", "shape"),
    [
        ("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight", (32,)),
        ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight", (32,)),
        ("mlp.experts.linear_fc1.weight1", "mlp.experts.local_experts.1.linear_fc1.weight", (16, 32)),
        ("mlp.experts.linear_fc2.weight0", "mlp.experts.local_experts.0.linear_fc2.weight", (32, 8)),
    ],
)
def test_mapping_reads_transformer_engines_names_as_the_plain_ones(mapper, fused, plain, shape):
    assert mapper.shards(f"decoder.layers.0.{fused}", shape) == mapper.shards(f"decoder.layers.0.{plain}", shape) != []


def test_mapping_reads_the_norm_that_transformer_engine_fuses_into_a_gated_delta_net(mapper):
    name = "model.layers.1.input_layernorm.weight"
    hybrid = replace(mapper, rules=FAMILIES["qwen3_5_moe_text"])
    assert hybrid.shards("decoder.layers.0.self_attention.in_proj.layer_norm_weight", (32,)) == [
        Shard(name, ((0, 32),), 0)
    ]


def test_mapping_numbers_layers_and_experts_across_ranks(mapper):
    name = "model.layers.1.mlp.experts.gate_up_proj"
    assert mapper.shards("decoder.layers.0.mlp.experts.linear_fc1.weight1", (16, 32)) == [
        Shard(name, ((3, 4), (8, 16), (0, 32)), 0),
        Shard(name, ((3, 4), (24, 32), (0, 32)), 8 * 32),
    ]


def test_mapping_refuses_a_parameter_that_it_does_not_know(mapper):
    with pytest.raises(InputError, match=r"shared_experts\.gate_weight"):
        mapper.shards("decoder.layers.0.mlp.shared_experts.gate_weight", (1, 32))


def test_mapping_narrows_to_any_run_of_a_padded_parameter():
    wholes = {"matrix": torch.rand(5, 6), "experts": torch.rand(2, 4, 6), "vector": torch.rand(7)}
    wholes["kernel"] = torch.rand(2, 3, 2, 2)
    shards = [
        Shard("matrix", ((1, 4), (3, 6)), 0),
        Shard("experts", ((1, 2), (2, 4), (3, 6)), 9),
        Shard("vector", ((2, 5),), 15),
        Shard("kernel", ((0, 2), (0, 3), (0, 2), (0, 2)), 18),
    ]
    expected = torch.cat([*(wholes[shard.name][shard.index].flatten() for shard in shards), torch.zeros(3)])
    for start, stop in combinations(range(len(expected) + 1), 2):
        run = torch.full([stop - start], torch.nan)
        load_shards({run: slice_shards(shards, start, stop)}, lambda name, index: wholes[name][index])
        assert torch.equal(run, expected[start:stop])


@pytest.mark.parametrize(
    ("family", "architecture", "reason"),
    [
        ("gemma2", {}, "gemma2 is not one of"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4}, "sliding window"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("qwen3_moe", {"norm_topk_prob": True, "num_experts_per_tok": 1}, "one expert a token"),
    ],
)
def test_families_say_what_they_do_not_support(tiny_model, family, architecture, reason):
    assert reason in unsupported_reason(spec_in(tiny_model(family, **architecture)))


def test_pretrained_refuses_files_that_disagree_with_their_config(tiny_model):
    spec = replace(spec_in(tiny_model(intermediate_size=32)), files=spec_in(tiny_model()).files)
    with pytest.raises(InputError, match=r"config\.json implies \[32, 32\]"):
        Pretrained(spec).read("model.layers.0.mlp.up_proj.weight", (slice(0, 1), slice(0, 1)))
