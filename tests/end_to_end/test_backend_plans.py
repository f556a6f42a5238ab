"""What is decided about Megatron and SGLang before either starts, and so needs neither."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig

from end_to_end.jobs import assert_refused, succeeded, write_rows
from relax_app.config import TrainConfig
from relax_app.layering import compose, is_beyond_the_schema, storable
from runkit import Layer, UsageError, parse_flags

pytestmark = pytest.mark.usefixtures("job")

RECIPES = Path(__file__).parents[2] / "recipes"
QWEN3 = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
SHAPES = {
    "qwen3": {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}


@pytest.fixture
def dry_run(job, tiny_model):
    """A recipe on a folder that has the real model's config, and a small one's tokenizer."""

    def run(recipe, flags=""):
        family = "qwen3_moe" if "a3b" in recipe else "qwen3"
        shutil.copytree(tiny_model(), family, dirs_exist_ok=True)
        AutoConfig.for_model(family, **QWEN3, **SHAPES[family]).save_pretrained(family)
        write_rows("maths.jsonl", [{"question": "x" * 1000, "answer": "#### 1"}])
        data = "--prompt-data maths.jsonl --megatron-python absent"
        return job.command(f"--config {RECIPES / recipe}.yaml --hf-checkpoint {family} {data} --dry-run {flags}")

    return run


def composed(flags, file=None):
    given = parse_flags(TrainConfig, shlex.split(flags), prog="", description="", also_accepts=is_beyond_the_schema)
    return compose(file and Path(file), Layer(given.values, "command line"))


def gib(plan, what):
    return float(re.search(rf"([\d.]+) {what}", plan)[1]) * 2**30


@pytest.mark.parametrize(
    ("recipe", "parameters", "lines"),
    [
        (
            "qwen3-4b-8gpu-colocate",
            "4,022.5M",
            ["Node 0: trainer ranks 0-7 on GPUs 0-7, taking turns with engines 0-7 on GPUs 0-7", "CP 1 x DP 4"],
        ),
        (
            "qwen3-4b-16gpu-async",
            "4,022.5M",
            ["Node 0: trainer ranks 0-7 on GPUs 0-7; ", "Node 1: engines 0-7 on GPUs 0-7; "],
        ),
        (
            "qwen3-30b-a3b-16gpu",
            "30,532.1M",
            ["Node 1: trainer ranks 8-15 on GPUs 0-7, taking turns with engines 2-3 on GPUs 0-7", "EP 8 x TP 1"],
        ),
    ],
)
def test_cluster_recipe_prints_its_placement_and_fits_its_gpus(dry_run, recipe, parameters, lines):
    plan = succeeded(dry_run(recipe)).out
    assert all(line in plan for line in [parameters, *lines]), plan
    assert 10 * 2**30 < gib(plan, "GiB a GPU") < 70 * 2**30
    assert (RECIPES / f"{recipe}.yaml").read_text().startswith("# NOT RUN.")


@pytest.mark.parametrize(("flags", "replicas"), [("", 4), ("--no-use-distributed-optimizer", 1)])
def test_megatron_estimate_is_the_published_bytes_a_parameter(dry_run, flags, replicas):
    """Megatron documents 18 for bfloat16 with float32 gradients, and 6 + 12 / d with its distributed optimizer."""
    plan = succeeded(dry_run("qwen3-4b-8gpu-colocate", flags)).out
    held = gib(plan, "weights and optimizer") + gib(plan, "gradients") - 2**30
    assert held == pytest.approx((6 + 12 / replicas) * 4.0225e9 / 2, rel=0.01)


def test_plan_moves_an_offloaded_optimizer_from_the_gpus_to_the_nodes_host_memory(dry_run):
    offload = "--use-precision-aware-optimizer --optimizer-cpu-offload"
    usual, offloaded = (succeeded(dry_run("qwen3-4b-16gpu-async", flags)).out for flags in ("", offload))
    freed = gib(usual, "weights and optimizer") - gib(offloaded, "weights and optimizer")
    assert freed == pytest.approx(12 * 4.0225e9 / 8, rel=0.03)
    taken = gib(offloaded, "GiB of host memory") - gib(usual, "GiB of host memory")
    assert taken == pytest.approx(16 * 4.0225e9, rel=0.03)


@pytest.mark.parametrize(
    ("backend", "flags", "bytes_a_parameter"),
    [("torch", "", 2 / 8), ("torch", "--ref-update-interval 2", 4 / 8), ("megatron", "", 2)],
)
def test_plan_counts_each_ranks_part_of_the_reference(job, tiny_model, backend, flags, bytes_a_parameter):
    shutil.copytree(tiny_model(), "qwen3")
    AutoConfig.for_model("qwen3", **QWEN3, **SHAPES["qwen3"]).save_pretrained("qwen3")
    resource = '--resource {"actor":[1,8],"rollout":[1,8]} --device auto --offload-train'
    common = f"--config job.yaml --hf-checkpoint qwen3 --train-backend {backend} {resource} --dry-run"
    without, with_one = (succeeded(job.command(f"{common} {kl}")).out for kl in ("", f"--kl-loss-coef 0.1 {flags}"))
    on_a_gpu, on_the_host = (gib(with_one, what) - gib(without, what) for what in ("weights and opt", "GiB of host"))
    assert on_a_gpu == pytest.approx(bytes_a_parameter * 4.0225e9, abs=0.1 * 2**30)
    assert on_the_host == pytest.approx(8 * bytes_a_parameter * 4.0225e9, abs=2**30)


def test_plan_counts_what_sleeps_in_host_memory_and_names_megatrons_layers(dry_run, monkeypatch):
    monkeypatch.setattr("relax_backends.registry.find_spec", lambda name: name == "transformer_engine")
    plan = succeeded(dry_run("qwen3-30b-a3b-16gpu")).out
    # Half of the trainer's 14 bytes a parameter and of the sync's 2, and two engines' 2 each.
    assert 12 * 30.53e9 < gib(plan, "GiB of host memory") < 15 * 30.53e9
    assert "TransformerEngine's layers" in plan
    assert "plain torch layers;" in succeeded(dry_run("qwen3-30b-a3b-16gpu", "--megatron-transformer-impl local")).out


def test_experts_on_gpus_are_refused_without_transformer_engine(dry_run, job, monkeypatch):
    monkeypatch.setattr("relax_backends.registry.find_spec", lambda name: False)
    assert "as this interpreter has no TransformerEngine" in succeeded(dry_run("qwen3-30b-a3b-16gpu")).out
    flags = '--hf-checkpoint qwen3_moe --train-backend megatron --resource {"actor":[1,8],"rollout":[1,8]} --save run'
    assert_refused(
        job.attempt(f"{flags} --device auto"), "loops over the experts", "--megatron-transformer-impl local"
    )


@pytest.mark.parametrize(
    ("recipe", "flags", "cause", "nearest"),
    [
        ("4b-8gpu-colocate", "--tensor-model-parallel-size 3", "32 attention heads", "--tensor-model-parallel-size 4"),
        ("4b-8gpu-colocate", "--pipeline-model-parallel-size 5", "36 layers", "--pipeline-model-parallel-size 4"),
        ("30b-a3b-16gpu", "--expert-model-parallel-size 6", "128 experts", "--expert-model-parallel-size 8"),
        ("4b-8gpu-colocate", "--context-parallel-size 3", "the 8 GPUs", "--context-parallel-size 4"),
        ("30b-a3b-16gpu", "--expert-model-parallel-size 32", "the 16 GPUs", "--expert-model-parallel-size 8"),
        ("4b-8gpu-colocate", "--expert-model-parallel-size 2", "with experts", "--expert-model-parallel-size 1"),
    ],
)
def test_layout_that_does_not_divide_is_refused_with_one_that_does(dry_run, recipe, flags, cause, nearest):
    assert_refused(dry_run(f"qwen3-{recipe}", flags), cause, f"that fits has {nearest}.")
    succeeded(dry_run(f"qwen3-{recipe}", nearest))


def test_layout_must_divide_the_key_value_heads_or_be_a_multiple(job, tiny_model):
    model = tiny_model(num_attention_heads=16, num_key_value_heads=4)
    flags = '--train-backend megatron --resource {"actor":[24,0],"rollout":[1,0]} --dry-run'
    job.run(f"{flags} --hf-checkpoint {model} --tensor-model-parallel-size 8")
    model = tiny_model(num_attention_heads=12, num_key_value_heads=4, hidden_size=48, intermediate_size=48)
    refusal = job.attempt(f"{flags} --hf-checkpoint {model} --tensor-model-parallel-size 3")
    assert_refused(refusal, "4 key-value heads", "that fits has --tensor-model-parallel-size 4.")


def test_engine_that_does_not_divide_the_heads_is_refused(dry_run):
    flags = '--resource {"actor":[1,8],"rollout":[1,6]} --rollout-num-gpus-per-engine 6'
    assert_refused(dry_run("qwen3-4b-8gpu-colocate", flags), "32 attention heads", "The nearest that does is 8")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tensor-model-parallel-size 2", "needs --train-backend megatron"),
        ("--train-backend megatron", "needs --resource"),
        ("--sglang-schedule-policy lpm", "needs --rollout-backend sglang"),
        ("--rollout-backend sglang --sglang-python absent/python", "make backends"),
        ("--rollout-backend sglang --sglang-engine-kinds prefill", "both prefill and decode"),
        ("--rollout-backend sglang --sglang-urls http://127.0.0.1:1 http://127.0.0.1:2", "give rollout [2, 0]"),
        ('--train-backend megatron --resource {"actor":[1,0],"rollout":[1,0]}', "has no Megatron"),
        (
            '--train-backend megatron --resource {"actor":[1,0],"rollout":[1,0]} --megatron-python absent/python',
            "make backends",
        ),
    ],
)
def test_backend_mistake_is_named(job, flags, cause):
    assert_refused(job.attempt(flags), cause)


def test_megatron_refuses_another_family_by_name(job, tiny_model):
    flags = '--train-backend megatron --resource {"actor":[1,0],"rollout":[1,0]} --dry-run'
    assert_refused(job.attempt(f"{flags} --hf-checkpoint {tiny_model('gpt2')}"), "gpt2", "--train-backend torch")


def test_options_pass_through_from_files_and_flags_one_by_one():
    settings = {
        "prompt_data": "train.jsonl",
        "hf_checkpoint": "model",
        "rollout_backend": "sglang",
        "sglang-mem-fraction-static": 0.7,
        "sglang_options": {"--schedule-policy": "lpm", "page_size": 16},
    }
    Path("own.yaml").write_text(json.dumps(settings))
    flags = "--sglang-mem-fraction-static=0.5 --sglang-page-size null --sglang-cuda-graph-bs 1 2 --sglang-log_requests"
    expected = {"mem_fraction_static": 0.5, "schedule_policy": "lpm", "cuda_graph_bs": [1, 2], "log_requests": True}
    assert composed(flags, "own.yaml").sglang_options == expected
    with pytest.raises(UsageError, match="unknown flag --sglan-page-size"):
        composed("--sglan-page-size 1")


def test_built_in_backends_withdraw_a_recipes_settings_for_the_others():
    flags = "--train-backend torch --rollout-backend embedded"
    config = composed(flags, RECIPES / "qwen3-30b-a3b-16gpu.yaml")
    assert (config.expert_model_parallel_size, config.sglang_options, config.gpus_per_engine) == (1, {}, 1)


def test_stored_interpreter_stays_the_link_into_its_environment():
    Path("python").symlink_to("/bin/sh")
    config = composed("--rollout-backend sglang --sglang-python ./python")
    assert storable(config).sglang_python == str(Path("python").absolute())
