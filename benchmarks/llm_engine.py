"""Generation beside transformers' two ways: uv run benchmarks/llm_engine.py --gsm8k train.jsonl

8 samples for each of 8 questions, at temperature 1. Each ends at its end token or after 256, so lengths are uneven.
The sides sample different text, so they are compared by response tokens a second. Loading is not timed.
"""

import asyncio
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from llm_limit import now
from llm_peers import padded_prompts, sampling
from llm_workloads import GROUP, Setup, alone, gsm8k_questions, parser_with_model, setup_of, sums

QUESTIONS, NEW_TOKENS = 8, 256


def ours(setup: Setup, questions: list[str]) -> tuple[float, list[int]]:
    from relax_backends import EmbeddedEngine, EngineConfig, ModelConfig, Policy, inspect_model
    from relax_core import Request, SamplingParams

    spec = inspect_model(ModelConfig(hf_checkpoint=setup.model, device=setup.device))
    engine = EmbeddedEngine(Policy(spec), EngineConfig(**setup.settings))
    requests = [
        Request(id=str(index), tokens=tokens, seed=index, sampling=SamplingParams(max_new_tokens=NEW_TOKENS))
        for index, tokens in enumerate(unpadded_prompts(spec.tokenizer, questions))
    ]

    async def generate():
        return await asyncio.gather(*map(engine.generate, requests))

    began = now()
    results = asyncio.run(generate())
    return now() - began, [len(result.tokens) for result in results]


def padded(setup: Setup, questions: list[str]) -> tuple[float, list[int]]:
    model, tokenizer = load(setup)
    prompts = padded_prompts(tokenizer, questions).to(setup.device)
    began = now()
    tokens = model.generate(**prompts, **sampling(NEW_TOKENS), pad_token_id=tokenizer.pad_token_id)
    ends = tokens[:, prompts.input_ids.shape[1] :] == tokenizer.eos_token_id
    return now() - began, (ends.cumsum(1) - ends.long() == 0).sum(1).tolist()


def continuous(setup: Setup, questions: list[str], page_size: int, batch_tokens: int) -> tuple[float, list[int]]:
    model, tokenizer = load(setup)
    prompts = unpadded_prompts(tokenizer, questions)
    pages = len(prompts) * (-(-(max(map(len, prompts)) + NEW_TOKENS) // page_size) + 1)
    batching = ContinuousBatchingConfig(page_size=page_size, num_blocks=2 * pages, max_batch_tokens=batch_tokens)
    settings = GenerationConfig(**sampling(NEW_TOKENS), eos_token_id=tokenizer.eos_token_id)
    began = now()
    results = model.generate_batch(prompts, settings, batching)
    assert len(results) == len(prompts)
    return now() - began, [len(result.generated_tokens) for result in results.values()]


def load(setup: Setup):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype).to(setup.device)
    return model, AutoTokenizer.from_pretrained(setup.model)


def unpadded_prompts(tokenizer, questions: list[str]) -> list[list[int]]:
    prompts = padded_prompts(tokenizer, questions)
    return [row[mask.bool()].tolist() for row, mask in zip(prompts.input_ids, prompts.attention_mask, strict=True)]


def main() -> None:
    parser = parser_with_model(__doc__)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K as JSON lines. Without it the questions are sums.")
    args = parser.parse_args()
    questions = gsm8k_questions(args.gsm8k, QUESTIONS) if args.gsm8k else sums(QUESTIONS)
    questions = [question for question in questions for _ in range(GROUP)]

    sides = [("ours", ours), ("generate", padded), ("ours", ours), ("continuous batching", continuous, 32, 256)]
    rates: dict[str, list[float]] = {}
    print(f"{'side':<21}{'seconds':>9}{'tokens':>8}{'shortest':>10}{'longest':>9}{'tokens a second':>17}")
    with setup_of(args) as setup:
        for side, generate, *options in sides:
            seconds, lengths = alone(generate, setup, questions, *options)
            rates.setdefault(side, []).append(rate := sum(lengths) / seconds)
            print(
                f"{side:<21}{seconds:>9.1f}{sum(lengths):>8}{min(lengths):>10}{max(lengths):>9}{rate:>17.0f}",
                flush=True,
            )
    own = rates.pop("ours")
    print(json.dumps({"ratios": {"generate": round(sum(own) / len(own) / max(map(max, rates.values())), 2)}}))


if __name__ == "__main__":
    main()
