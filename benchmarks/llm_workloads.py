"""The models and prompts that the LLM benchmarks share."""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from relax_rollout.data.tasks import generate_rows

GROUP = 8
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM_MODEL = "random-qwen3"
_QWEN3_06B = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Setup:
    model: str
    device: str
    settings: dict[str, object]
    """More settings for our side."""

    @property
    def dtype(self) -> str:
        return "float32" if self.device == "cpu" else "bfloat16"


@dataclass(frozen=True)
class Workload:
    questions: list[str]
    prompts_a_step: int
    new_tokens: int

    @property
    def steps(self) -> int:
        return len(self.questions) // self.prompts_a_step


def parser_with_model(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--model", help=f"Unset: {SMALL_MODEL}, or on a GPU {RANDOM_MODEL}, which has Qwen3-0.6B's shape."
    )
    parser.add_argument("--settings", type=json.loads, default={}, help="""For our side: '{"cuda_graphs": true}'.""")
    return parser


@contextmanager
def setup_of(args: argparse.Namespace) -> Iterator[Setup]:
    model = args.model or (SMALL_MODEL if args.device == "cpu" else RANDOM_MODEL)
    with TemporaryDirectory() as folder:
        if model == RANDOM_MODEL:
            model = alone(save_random_model, folder, _QWEN3_06B)
        yield Setup(model, args.device, args.settings)


def alone(function: Callable, *args):
    """Call it in a process of its own, so that its memory and threads are its own too."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def save_random_model(folder: str, shape: dict) -> str:
    """A Qwen3 with random weights, and a tokenizer trained on the built-in tasks."""
    import torch
    from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM

    texts = [row["input"] for task in ("sums", "last-digit") for row in generate_rows(task)]
    tokenizer = Qwen2Tokenizer().train_new_from_iterator(texts, 512, show_progress=False)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    Qwen3ForCausalLM(Qwen3Config(**shape, eos_token_id=tokenizer.eos_token_id)).save_pretrained(folder)
    return folder


def sums(count: int) -> list[str]:
    return [row["input"] for row in generate_rows("sums")[:count]]


def gsm8k_questions(file: Path, count: int) -> list[str]:
    with file.open(encoding="utf-8") as lines:
        return [json.loads(line)["question"] for line in islice(lines, count)]


def instructed(model: str, instruction_tokens: int, count: int) -> list[str]:
    """Questions that all follow one instruction, which is made of worked sums."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    examples = "".join(
        f"{row['input']} It is {row['label']}.\n" for row in generate_rows("sums")[-instruction_tokens:]
    )
    instruction = tokenizer.decode(
        tokenizer.encode(examples, add_special_tokens=False, verbose=False)[:instruction_tokens]
    )
    return [f"{instruction}\n\nExplain each step, at length. {question}" for question in sums(count)]
