"""What the GPU path asks of a device, recorded on meta tensors. See `simulated_gpu`."""

import asyncio
import gc
import sys
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoConfig

from relax_backends import EmbeddedEngine, EngineConfig, LoraConfig, Policy, TorchTrainer, TrainerConfig
from relax_backends.engine import engine as engine_module
from relax_backends.memory import Workload, trainer_estimate
from relax_core import Request, SamplingMask, SamplingParams, sampler_sets, set_log_mass

pytest.importorskip("triton")
from simulated_gpu import SHARED_MEMORY, SimulatedGpu, compile_for, names, on_meta

QWEN3 = {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
MOONLIGHT = {
    "hidden_size": 2048,
    "intermediate_size": 11_264,
    "moe_intermediate_size": 1408,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "n_routed_experts": 64,
    "first_k_dense_replace": 1,
}
SHAPES = {
    "0.6B": ("qwen3", QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}, 28),
    "4B": ("qwen3", QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32}, 36),
    "llama": ("llama", {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}, 16),
    "experts": ("qwen3_moe", QWEN3 | {"num_experts": 32, "num_key_value_heads": 4}, 12),
    "qwen3_5": ("qwen3_5_text", {"hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": True}, 32),
    "gemma2": ("gemma2", {}, 26),
    "gemma4": ("gemma4_text", {"num_kv_shared_layers": 0, "final_logit_softcapping": 30.0}, 12),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 32}, 6),
    "deepseek": ("deepseek_v3", MOONLIGHT, 12),
    "lfm2": ("lfm2", {"hidden_size": 2048}, 16),
}
NEW_KINDS = ["qwen3_5", "gemma2", "gemma4", "gpt_oss", "deepseek", "lfm2"]
FIRST_LAYER = {"qwen3_5": "linear_attention", "gemma4": "sliding_attention", "lfm2": "conv"}
"""These alternate with full attention, so that two layers have both kinds."""


class Likelihood:
    temperature = 1.0

    def __call__(self, samples, log_probs, entropy):
        return -log_probs.sum(), {}


@pytest.fixture
def gpu(monkeypatch):
    async def on_this_thread(function, *args):
        return function(*args)

    monkeypatch.setattr(engine_module, "on_device", on_this_thread)  # A dispatch mode covers one thread.
    with SimulatedGpu(monkeypatch) as simulated:
        yield simulated


@pytest.fixture
def model(spec_of):
    def shaped(name, layers=None, **changes):
        family, shape, all_layers = SHAPES[name]
        if name in FIRST_LAYER:
            shape = shape | {"layer_types": [FIRST_LAYER[name], "full_attention"] * ((layers or all_layers) // 2)}
        config = AutoConfig.for_model(
            family, **shape, num_hidden_layers=layers or all_layers, max_position_embeddings=2**15
        )
        return on_meta(spec_of(), architecture=config, stop_token_ids=frozenset(), **changes)

    return shaped


def requests_of(rng, groups, prompt, response, **sampling):
    """Groups of 8. `prompt` and `response` are ranges of lengths."""
    prompts = [rng.integers(100, size=rng.integers(*prompt)).tolist() for _ in range(groups)]
    return [
        Request(
            id=str(index),
            tokens=prompts[index // 8],
            seed=index,
            sampling=SamplingParams(max_new_tokens=int(rng.integers(*response)), **sampling),
        )
        for index in range(8 * groups)
    ]


def samples_of(sample_of, rng, groups, prompt, response):
    return [
        sample_of(request.tokens, rng.integers(100, size=request.sampling.max_new_tokens))
        for request in requests_of(rng, groups, prompt, response)
    ]


def rl_step(engine, trainer, generate, requests, samples):
    async def train():
        await engine.sleep()
        trainer.backward(samples, Likelihood())
        await engine.update_weights(1, trainer.weights())
        await engine.wake()

    generate(engine, requests)
    asyncio.run(train())


@pytest.mark.parametrize("name", ["0.6B", "experts", *NEW_KINDS])
def test_gpu_path_compiles_and_captures_nothing_after_its_first_step(gpu, model, generate, sample_of, name):
    policy, rng = Policy(model(name, layers=2), trainable=True), np.random.default_rng(0)
    trainer = TorchTrainer(policy, TrainerConfig(max_tokens_per_gpu=8192))
    engine = EmbeddedEngine(policy, EngineConfig(kv_cache_gib=1, max_running_requests=40))
    rl_step(
        engine, trainer, generate, requests_of(rng, 1, (9, 10), (2, 3)), samples_of(sample_of, rng, 1, (9, 10), (2, 3))
    )
    compiled, graphs = set(gpu.compiled), len(gpu.graphs)
    assert graphs == len([8, 16, 32, 48])
    gpu.taken()
    for groups in (1, 3, 6):
        requests, samples = (
            requests_of(rng, groups, (1, 3000), (1, 40)),
            samples_of(sample_of, rng, 2, (1, 3000), (1, 3000)),
        )
        rl_step(engine, trainer, generate, requests, samples)
    assert (set(gpu.compiled), len(gpu.graphs)) == (compiled, graphs)
    calls = gpu.taken()
    rows = {call.shapes[1][0] for call in calls if call.name in ("forward_kernel", "score_kernel")}
    assert len(rows) > 4
    assert rows <= set(range(256, 8193, 256))
    assert not [name for name in names(calls) if "attention" in name]  # torch's would be planned for each shape.


def test_gpu_path_attends_with_one_kernel_a_layer_and_no_mask_or_copy(gpu, model, sample_of):
    trainer = TorchTrainer(Policy(model("0.6B", layers=3), trainable=True), TrainerConfig(max_tokens_per_gpu=8192))
    samples = samples_of(sample_of, np.random.default_rng(0), 1, (1500, 1501), (1400, 1500))
    gpu.taken()
    trainer.backward(samples, Likelihood())
    calls = gpu.taken()
    attention = [call.shapes[1:] for call in calls if call.name == "forward_kernel"]
    assert len(attention) == 3 * 3  # The prompt, and then two micro-batches of four responses.
    for query, key, value, *_ in attention:
        assert key == value == (query[0], 8, 128)
    assert [shapes[3] for shapes in attention[3:]] == [(1499, 8, 128)] * 6
    # The other operations on keys add up the prompt's gradients, and the host sends only lists.
    assert max(np.prod(call.shapes[-1]) for call in calls if call.name == "from host") <= 8192
    on_heads = {call.name for call in calls if any(shape[1:] == (8, 128) for shape in call.shapes)}
    assert not [name for name in on_heads if any(word in name for word in ("cat", "index", "repeat"))]


def host_work(action):
    """How many lines of Python it runs."""
    lines = 0

    def count(frame, event, _):
        nonlocal lines
        lines += event == "line"
        return count

    sys.settrace(count)
    try:
        action()
    finally:
        sys.settrace(None)
    return lines


@pytest.mark.parametrize("name", ["0.6B", "experts", *NEW_KINDS])
def test_gpu_path_decode_step_does_the_same_work_at_any_context(gpu, model, name):
    from relax_backends.engine.requests import new_job

    def one_step(context):
        """Two groups run, and a request that does not fit waits."""
        spec = model(name, layers=2)
        budget = (2 * context + 400) * spec.cache_bytes_per_token / 2**30
        engine = EmbeddedEngine(Policy(spec), EngineConfig(kv_cache_gib=budget, max_running_requests=32))
        scheduler = engine._scheduler
        scheduler.resize(engine._allocate())
        for request in requests_of(np.random.default_rng(0), 3, (context, context + 1), (20, 21)):
            scheduler.add(new_job(request, spec, 2**15))

        def step():
            batch = scheduler.schedule()
            for job, (token, _) in zip(batch.jobs, engine._forward(batch), strict=True):
                job.tokens.append(token)
            return batch

        while step().prefill:
            pass
        assert len(step().decode) == 16
        gpu.taken()
        return host_work(step), gpu.taken(), [(call.name, call.shapes[:1]) for call in gpu.graphs[-1]]

    (short_lines, short_calls, short_graph), (long_lines, long_calls, long_graph) = one_step(500), one_step(12_000)
    assert (long_lines, long_calls) == (short_lines, short_calls)
    assert [name for name, _ in long_graph] == [name for name, _ in short_graph]
    assert names(long_calls) == {"from host": 6, "replay": 1, "to host": 1}
    in_graph = names(gpu.graphs[-1])
    grouped = {"experts": 4, "gpt_oss": 4, "deepseek": 2}.get(name, 0)
    assert (in_graph["draw_kernel"], in_graph["grouped_linear_kernel"]) == (1, grouped)
    assert not in_graph.keys() & {"from host", "to host"}


@pytest.mark.parametrize(
    ("name", "sampling"),
    [
        ("0.6B", {}),
        ("0.6B", {"top_p": 0.9}),
        ("0.6B", {"top_k": 20}),
        ("qwen3_5", {}),
        ("gemma4", {}),
        ("gpt_oss", {}),
    ],
)
def test_gpu_path_never_copies_cached_keys(gpu, model, generate, name, sampling):
    engine = EmbeddedEngine(Policy(model(name, layers=2)), EngineConfig(kv_cache_gib=1, max_running_requests=16))
    generate(engine, requests_of(np.random.default_rng(0), 3, (2500, 5000), (2, 9), **sampling))
    stored = {tuple(states.shape) for layer in engine._runner._cache.layers for states in layer}
    calls = [*gpu.taken(), *(call for graph in gpu.graphs for call in graph)]
    assert {call.name for call in calls if stored.intersection(call.shapes)} == {"forward_kernel"}
    assert not any(names(graph).keys() & {"from host", "to host"} for graph in gpu.graphs)
    assert max(call.shapes[1][0] for call in calls if call.name == "forward_kernel") == 2048


def test_gpu_path_keeps_sampling_masks_with_no_further_wait_for_the_device(gpu, model, generate, sample_of):
    class WithSets(Likelihood):
        token_sets = staticmethod(sampler_sets)

        def __call__(self, samples, log_probs, entropy, set_log_probs):
            return (set_log_mass(sampler_sets(samples), set_log_probs, len(log_probs)) - log_probs).sum(), {}

    policy, rng = Policy(model("0.6B", layers=2), trainable=True), np.random.default_rng(0)
    engine = EmbeddedEngine(policy, EngineConfig(kv_cache_gib=1, max_running_requests=8))
    requests = requests_of(rng, 1, (9, 10), (4, 5), top_p=0.9, top_k=512)
    results = generate(engine, [replace(request, return_sampling_mask=True) for request in requests])
    assert [len(result.sampling_mask) for result in results] == [4] * 8
    assert [names(graph).keys() & {"from host", "to host"} for graph in gpu.graphs] == [set()]
    samples = samples_of(sample_of, rng, 1, (9, 10), (300, 400))
    for sample in samples:
        sample.sampling_mask = SamplingMask.of([[token, 200] for token in sample.tokens], sample.rollout_log_probs)
    trainer = TorchTrainer(policy, TrainerConfig())
    gpu.taken()
    trainer.backward(samples, WithSets())
    calls = names(gpu.taken())
    assert calls["score_backward_kernel"] > 1
    assert "to host" not in calls


@pytest.mark.parametrize(
    ("name", "tokens", "checkpointing", "lora"),
    [
        ("0.6B", 8192, False, 0),
        ("0.6B", 20_480, False, 0),
        ("4B", 8192, False, 0),
        ("4B", 20_480, True, 0),
        ("llama", 8192, True, 0),
        ("llama", 20_480, False, 32),
        ("experts", 8192, False, 0),
        *((name, 8192, False, 0) for name in NEW_KINDS),
        ("qwen3_5", 20_480, True, 0),
    ],
)
def test_gpu_path_memory_plan_is_within_a_tenth_of_the_tensors(
    gpu, model, sample_of, name, tokens, checkpointing, lora
):
    spec = model(name, lora=LoraConfig(lora_rank=lora) if lora else None)
    config = TrainerConfig(max_tokens_per_gpu=8192, gradient_checkpointing=checkpointing)
    trainer = TorchTrainer(Policy(spec, trainable=True), config)
    # The second micro-batch meets the gradients of the first.
    samples = [sample_of([first] * 100, [1] * (tokens - 99)) for first in (1, 2)]
    plan = trainer_estimate(spec, config, Workload(longest_trained=tokens, longest_generated=0, samples_per_step=2))
    gc.collect()  # The plan leaves a skeleton of the model.
    gpu.peak = weights = gpu.in_use
    trainer.backward(samples, Likelihood())
    assert plan.activations == pytest.approx(gpu.peak - gpu.in_use, rel=0.1)
    assert plan.gradients == pytest.approx(gpu.in_use - weights, rel=0.01)


@pytest.mark.parametrize("capability", [80, 90])
def test_gpu_path_kernels_compile(gpu, model, generate, sample_of, capability, monkeypatch):
    """Triton keeps what it has compiled on the disk, so only the first run is slow."""
    monkeypatch.setattr("relax_backends.kernels.cuda.tilings.is_hopper", lambda _: capability == 90)
    rng = np.random.default_rng(0)
    for name in ("0.6B", "experts", *NEW_KINDS):
        policy = Policy(model(name, layers=2), trainable=True)
        engine = EmbeddedEngine(policy, EngineConfig(kv_cache_gib=1, max_running_requests=8))
        generate(engine, requests_of(rng, 1, (9, 10), (2, 3)))
        if name != "experts":
            samples = samples_of(sample_of, rng, 1, (9, 10), (2, 3))
            TorchTrainer(policy, TrainerConfig()).backward(samples, Likelihood())
    assert len({name for name, *_ in gpu.compiled}) == 20
    for (name, *_), launch in gpu.compiled.items():
        compiled = compile_for(capability, *launch)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY[capability], name
        if name in ("forward_kernel", "tile_kernel"):  # Keys are fetched 16 bytes at a time, ahead of their use.
            assert "cp.async.cg.shared.global" in compiled.asm["ptx"], name
