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
    ignores_eos: bool = False
    """Every response then has `new_tokens`, so both sides do the same work."""

    @property
    def steps(self) -> int:
        return len(self.questions) // self.prompts_a_step


def parser_with_device(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--settings", type=json.loads, default={}, help="""For our side: '{"kernels": "reference"}'."""
    )
    return parser


def parser_with_model(description: str) -> argparse.ArgumentParser:
    parser = parser_with_device(description)
    parser.add_argument(
        "--model", help=f"Unset: {SMALL_MODEL}, or on a GPU {RANDOM_MODEL}, which has Qwen3-1.7B's shape."
    )
    return parser


@contextmanager
def setup_of(args: argparse.Namespace) -> Iterator[Setup]:
    model = args.model or (SMALL_MODEL if args.device == "cpu" else RANDOM_MODEL)
    with TemporaryDirectory() as folder:
        if model == RANDOM_MODEL:
            model = alone(save_random_model, folder, None, args.device)
        yield Setup(model, args.device, args.settings)


def alone(function: Callable, *args):
    """Call it in a process of its own, so that its memory and threads are its own too."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def save_random_model(folder: str, shape: dict | None, device: str = "cpu") -> str:
    """A Qwen3 with random weights, and a tokenizer trained on the built-in tasks."""
    import torch

    from relax_backends.doctor import random_model

    texts = [row["input"] for task in ("sums", "last-digit") for row in generate_rows(task)]
    return random_model.save_random_model(Path(folder), shape or random_model.QWEN3_1_7B, torch.device(device), texts)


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
