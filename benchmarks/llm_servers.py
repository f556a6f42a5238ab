"""SGLang and llama.cpp as peers of the engine. Each gives its seconds and its responses' lengths."""

import asyncio
import json
import socket
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm_workloads import Setup
from relax_backends import EngineConfig, ModelConfig, SglangConfig, SglangEngine, inspect_model
from relax_backends.doctor.limits import now
from relax_core import Request, SamplingParams


async def timed(engine, prompts: list[list[int]], new_tokens: int) -> tuple[float, list[int]]:
    sampling = SamplingParams(max_new_tokens=new_tokens)
    requests = [
        Request(id=str(seed), tokens=tokens, seed=seed, sampling=sampling) for seed, tokens in enumerate(prompts)
    ]
    began = now()
    results = await asyncio.gather(*map(engine.generate, requests))
    seconds = now() - began
    await engine.close()
    return seconds, [len(result.tokens) for result in results]


def sglang(setup: Setup, prompts: list[list[int]], new_tokens: int, python: str) -> tuple[float, list[int]]:
    engine = SglangEngine.launch(
        inspect_model(ModelConfig(hf_checkpoint=setup.model, device=setup.device)),
        SglangConfig(rollout_backend="sglang", sglang_python=python),
        EngineConfig(max_running_requests=len(prompts)),
        start_timeout=600,
        threads=torch.get_num_threads(),
        longest=max(map(len, prompts)) + new_tokens,
    )
    return asyncio.run(timed(engine, prompts, new_tokens))


def llama_cpp(
    setup: Setup, prompts: list[list[int]], new_tokens: int, server: str, flags: str
) -> tuple[float, list[int]]:
    """Weights and cache are float32, as ours are on a CPU. A prompt's samples are one request, and share its keys."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    context = len(prompts) * (max(map(len, prompts)) + new_tokens + 1)
    options = (
        f"--host 127.0.0.1 --port {port} --offline --threads {torch.get_num_threads()} --parallel {len(prompts)} "
    )
    options += f"--ctx-size {context} --cache-type-k f32 --cache-type-v f32 --cache-ram 0 --log-disable {flags}"

    async def complete(session: aiohttp.ClientSession, prompt: tuple[int, ...]) -> list[int]:
        count = prompts.count(list(prompt))
        sampling = {"samplers": ["temperature"], "temperature": 1.0, "seed": 0}
        body = {"prompt": prompt, "n_predict": new_tokens, "n_cmpl": count, **sampling}
        async with session.post("/completion", json=body) as reply:
            results = await reply.json()
        return [result["tokens_predicted"] for result in (results if count > 1 else [results])]

    async def generate(process: subprocess.Popen) -> tuple[float, list[int]]:
        timeout = aiohttp.ClientTimeout(total=None)
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", raise_for_status=True, timeout=timeout
        ) as session:
            while True:
                try:
                    await session.get("/health")
                    break
                except aiohttp.ClientError:
                    assert process.poll() is None, f"{server} has ended"
                    await asyncio.sleep(0.2)
            began = time.perf_counter()
            groups = await asyncio.gather(
                *(complete(session, prompt) for prompt in dict.fromkeys(map(tuple, prompts)))
            )
            return time.perf_counter() - began, [length for group in groups for length in group]

    with TemporaryDirectory() as folder:
        save_gguf(setup.model, file := Path(folder, "model.gguf"))
        with subprocess.Popen([server, "--model", file, *options.split()]) as process:
            try:
                return asyncio.run(generate(process))
            finally:
                process.kill()


def save_gguf(name: str, file: Path) -> None:
    """A Llama with a byte-level BPE tokenizer, in float32."""
    import gguf

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    assert config.model_type == "llama", "Only a Llama is converted for llama.cpp."
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_token_types([kinds[token in tokenizer.added_tokens_decoder] for token in range(config.vocab_size)])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels, and transformers the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
