"""The doctor's checks, in order."""

import asyncio
import gc
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers.utils.logging import disable_progress_bar

from relax_backends.config import ModelConfig
from relax_backends.doctor import environment, trials
from relax_backends.doctor.config import DoctorConfig, Finding
from relax_backends.doctor.random_model import LAYER_KINDS, QWEN3_0_6B, QWEN3_1_7B, save_random_model
from relax_backends.hardware import GIB, choose_device, choose_dtype, choose_kernels, free_gpu_memory
from relax_backends.kernels.cases import Shapes
from relax_backends.kernels.check import USE_THE_REFERENCE, kernel_errors
from relax_backends.kernels.loading import kernels_named
from relax_backends.model.spec import ModelSpec, inspect_model

_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_LEARNER = {
    **_HEADS,
    "vocab_size": 8,
    "hidden_size": 64,
    "intermediate_size": 128,
    "head_dim": 16,
    "num_hidden_layers": 2,
}
_WINDOWED = {**_LEARNER, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
_LEARNERS = (
    _LEARNER,
    {
        **_LEARNER,
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    {**_WINDOWED, "model_type": "gemma3_text", "query_pre_attn_scalar": 16, "tie_word_embeddings": False},
    {**_WINDOWED, "model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2},
)
_SMALL = {
    **_HEADS,
    "vocab_size": 32_768,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "head_dim": 128,
    "num_hidden_layers": 8,
}


def diagnose(config: DoctorConfig) -> Iterator[Finding]:
    """Each finding as soon as it is known. A check that raises is a fault, and the others still run."""
    model = ModelConfig(hf_checkpoint="random", device=config.device, dtype=config.dtype, kernels=config.kernels)
    device = choose_device(model)
    dtype = choose_dtype(model, device)
    kernels = choose_kernels(model, device, dtype)
    disable_progress_bar()

    def on_a_random_model(shape: dict[str, Any], trial: Callable[[ModelSpec], Any]) -> Any:
        with TemporaryDirectory() as folder:
            saved = save_random_model(Path(folder), shape, device)
            return asyncio.run(trial(inspect_model(model.model_copy(update={"hf_checkpoint": saved}))))

    def speed() -> list[Finding]:
        if device.type == "cpu" and dtype is not torch.float32:
            return [Finding("note", "Speed", "not measured. On most CPUs bfloat16 is many times slower than float32")]
        is_large = device.type == "cuda" and free_gpu_memory(device) > 20 * GIB
        shape, prompts, response = (QWEN3_0_6B, 32, 512) if is_large else (_SMALL, 4, 32)
        findings: list[Finding] = on_a_random_model(shape, lambda spec: trials.speed(spec, prompts, response))
        return findings

    checks: dict[str, Callable[[], Iterable[Finding]]] = {
        "Versions": lambda: [environment.versions()],
        "Resources": lambda: environment.resources(config, device),
        "C compiler": lambda: [environment.triton_compiler()] if kernels == "cuda" else [],
        "NCCL": lambda: [environment.nccl()] if device.type == "cuda" else [],
        "Megatron": lambda: environment.megatron(config.megatron_python, device),
        "SGLang": lambda: environment.sglang(config.sglang_python, device),
        "Kernels": lambda: _kernels(kernels, device, dtype),
        "Learning": lambda: (on_a_random_model(shape, trials.learning) for shape in _LEARNERS),
        "Speed": speed,
    }
    for subject, check in checks.items():
        try:
            yield from check()
        except Exception as error:
            yield Finding("fault", subject, " ".join(str(error).split()) or type(error).__name__)
        gc.collect()


def _kernels(name: str, device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    if name == "reference":
        yield Finding(
            "note", "Kernels", "plain torch. The tuned ones need float32 on a CPU, or Triton and an Ampere GPU"
        )
        return
    hidden, vocabulary = QWEN3_1_7B["hidden_size"], QWEN3_1_7B["vocab_size"]
    shapes = Shapes(hidden=hidden, vocabulary=vocabulary, layers=LAYER_KINDS, dtype=dtype, device=device)
    errors: dict[str, list[float]] = {}
    for kernel, error in kernel_errors(kernels_named(name), shapes):
        errors.setdefault(kernel, []).append(error)
    for kernel, found in errors.items():
        error = float(np.max(found))
        if error <= shapes.tolerance:
            yield Finding("ok", "Kernel", f"{kernel}: within {error:.1g} of the reference")
        else:
            yield Finding("fault", "Kernel", f"{kernel}: {error:.2g} from the reference. {USE_THE_REFERENCE}")
