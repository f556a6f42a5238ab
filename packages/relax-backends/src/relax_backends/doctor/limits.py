"""The least time in which a machine's arithmetic and memory could do a training step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch

from relax_backends.kernels.loading import kernels_named
from relax_backends.model.prefix_tree import PrefixTree
from relax_backends.model.spec import ModelSpec
from relax_core import Sample

# The gradient is read for its norm. Then it, the weight and two moments are read, and all but it are written.
_OPTIMIZER_BYTES = 8 * 4


def now() -> float:
    """The time, once the GPU has done what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return perf_counter()


@dataclass(frozen=True)
class Machine:
    flops: float
    bandwidth: float

    def seconds(self, flops: float | np.ndarray, moved: float | np.ndarray) -> float:
        """For one piece of work, or the sum over an array of them."""
        return float(np.maximum(flops / self.flops, moved / self.bandwidth).sum())


def measure_machine(device: str, dtype: torch.dtype) -> Machine:
    """The best seen, by torch's matmul or on a CPU by ours, and by a read or an update in place."""
    size = 8192 if device != "cpu" else 2048 if dtype is torch.float32 else 512
    square = torch.randn(size, size, device=device, dtype=dtype)
    matmul = _fastest(lambda: square @ square)
    if device == "cpu":
        matmul = min(matmul, _fastest(lambda: kernels_named("cpu").linear(square, square)))
    large = torch.ones(2**28, device=device)
    bandwidth = max(large.nbytes / _fastest(large.sum), 2 * large.nbytes / _fastest(large.neg_))
    return Machine(2 * size**3 / matmul, bandwidth)


def _fastest(work: Callable[[], object]) -> float:
    def once() -> float:
        began = now()
        work()
        return now() - began

    return min(once() for _ in range(10))


def least_seconds(spec: ModelSpec, samples: Sequence[Sample], machine: Machine) -> dict[str, float]:
    """For each phase of a dense model's step. Each distinct prefix counts once. Only matmuls, weights and keys count.

    `backward` is the trainer's forward pass and the backward pass, which is twice that.
    """
    config, (layers, _, head_size) = spec.text_config, spec.cache_shape
    head = config.vocab_size * config.hidden_size
    body = spec.parameter_count - head * (1 if config.tie_word_embeddings else 2)
    weight_bytes = (body + head) * spec.dtype.itemsize

    tree = PrefixTree([sample.tokens[:-1] for sample in samples])
    # For each node: which of its response's tokens it predicts, or -1 inside the prompt, and the last that reads it.
    predicts, last_read = np.empty(len(tree), dtype=np.int64), np.zeros(len(tree), dtype=np.int64)
    for sample, path in zip(samples, tree.paths, strict=True):
        predicts[path] = np.maximum(np.arange(len(path)) - (len(path) - sample.response_length), -1)
        last_read[path] = np.maximum(last_read[path], sample.response_length - 1)
    attention = 4 * layers * config.num_attention_heads * head_size * (tree.positions + 1)
    flops = 2.0 * body + attention + 2 * head * (predicts >= 0)
    step, steps = predicts.clip(min=0), predicts.max() + 1
    by_step = np.bincount(step, flops, steps)
    cached = (np.bincount(step, minlength=steps + 1) - np.bincount(last_read + 1, minlength=steps + 1)).cumsum()
    return {
        "prefill": machine.seconds(by_step[0], weight_bytes),
        "decode": machine.seconds(by_step[1:], weight_bytes + cached[1:steps] * spec.cache_bytes_per_token),
        "backward": machine.seconds(3 * flops.sum(), 3 * weight_bytes),
        "optimizer": machine.seconds(0, _OPTIMIZER_BYTES * spec.parameter_count),
    }
