"""Generation beside transformers, SGLang and llama.cpp: uv run benchmarks/llm_engine.py --gsm8k train.jsonl

8 samples for each of 8 questions, at temperature 1. Each ends at its end token or after 256, so lengths are uneven.
The sides sample different text, so they are compared by response tokens a second. Loading is not timed.
SGLang and llama.cpp take part where they are installed, and compute in the same type as the others.
"""

import asyncio
import json
import shutil
from pathlib import Path
from statistics import mean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from llm_peers import padded_prompts, sampling
from llm_servers import llama_cpp, sglang, timed
from llm_workloads import GROUP, Setup, alone, gsm8k_questions, parser_with_model, setup_of, sums
from relax_backends import EmbeddedEngine, EngineConfig, ModelConfig, Policy, inspect_model
from relax_backends.doctor.limits import now

QUESTIONS, NEW_TOKENS = 8, 256
BUILT_SGLANG = str(Path(__file__).parents[1] / ".backends/sglang/bin/python")
PEERS = ["transformers", "SGLang", "llama.cpp"]


def ours(setup: Setup, prompts: list[list[int]], new_tokens: int) -> tuple[float, list[int]]:
    model, engine = (
        {key: setup.settings[key] for key in setup.settings.keys() & kind.model_fields}
        for kind in (ModelConfig, EngineConfig)
    )
    spec = inspect_model(ModelConfig(hf_checkpoint=setup.model, device=setup.device, **model))
    return asyncio.run(timed(EmbeddedEngine(Policy(spec), EngineConfig(**engine)), prompts, new_tokens))


def padded(setup: Setup, prompts: list[list[int]], new_tokens: int) -> tuple[float, list[int]]:
    model, tokenizer = load(setup)
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(setup.device)
    began = now()
    tokens = model.generate(**batch, **sampling(new_tokens), pad_token_id=tokenizer.pad_token_id)
    ends = tokens[:, batch.input_ids.shape[1] :] == tokenizer.eos_token_id
    return now() - began, (ends.cumsum(1) - ends.long() == 0).sum(1).tolist()


def continuous(
    setup: Setup, prompts: list[list[int]], new_tokens: int, page_size: int, batch_tokens: int
) -> tuple[float, list[int]]:
    model, tokenizer = load(setup)
    pages = len(prompts) * (-(-(max(map(len, prompts)) + new_tokens) // page_size) + 1)
    batching = ContinuousBatchingConfig(page_size=page_size, num_blocks=2 * pages, max_batch_tokens=batch_tokens)
    settings = GenerationConfig(**sampling(new_tokens), eos_token_id=tokenizer.eos_token_id)
    began = now()
    results = model.generate_batch(prompts, settings, batching)
    assert len(results) == len(prompts)
    return now() - began, [len(result.generated_tokens) for result in results.values()]


def load(setup: Setup):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype).to(setup.device)
    return model, AutoTokenizer.from_pretrained(setup.model)


def main() -> None:
    parser = parser_with_model(__doc__)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K as JSON lines. Without it the questions are sums.")
    parser.add_argument("--sglang-python", default=shutil.which(BUILT_SGLANG), help="Unset: that of `make backends`.")
    parser.add_argument("--llama-server", default=shutil.which("llama-server"), help="llama.cpp's server, for a CPU.")
    parser.add_argument("--only", nargs="+", choices=["generate"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    args = parser.parse_args()
    questions = gsm8k_questions(args.gsm8k, QUESTIONS) if args.gsm8k else sums(QUESTIONS)

    sides = [("ours", ours)]
    if "transformers" in args.peers:
        sides += [("transformers", padded), ("transformers, continuous", continuous, 32, 256), ("ours", ours)]
    if "SGLang" in args.peers and args.sglang_python:
        sides.append(("SGLang", sglang, args.sglang_python))
    if "llama.cpp" in args.peers and args.llama_server and args.device == "cpu":
        for flags in ("--no-kv-unified --flash-attn off", "--kv-unified --flash-attn on"):
            sides.append((f"llama.cpp {flags}", llama_cpp, args.llama_server, flags))
    if len(sides) == 1:
        parser.error("none of these peers is installed")
    rates: dict[str, list[float]] = {}
    print(f"{'side':<44}{'seconds':>9}{'tokens':>8}{'shortest':>10}{'longest':>9}{'tokens a second':>17}")
    with setup_of(args) as setup:
        batch = padded_prompts(AutoTokenizer.from_pretrained(setup.model), questions)
        prompts = [row[mask.bool()].tolist() for row, mask in zip(batch.input_ids, batch.attention_mask, strict=True)]
        for side, generate, *options in [*sides, ("ours", ours)]:
            seconds, lengths = alone(
                generate, setup, [row for row in prompts for _ in range(GROUP)], NEW_TOKENS, *options
            )
            rates.setdefault(side, []).append(rate := sum(lengths) / seconds)
            print(
                f"{side:<44}{seconds:>9.1f}{sum(lengths):>8}{min(lengths):>10}{max(lengths):>9}{rate:>17.0f}",
                flush=True,
            )
    own = mean(rates.pop("ours"))
    print(json.dumps({"ratios": {"generate": round(own / max(map(max, rates.values())), 2)}}))


if __name__ == "__main__":
    main()
