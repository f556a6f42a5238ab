"""Where a step's time goes, beside the least that this machine's arithmetic and memory allow."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from relax_backends.engine.engine import EmbeddedEngine
from relax_backends.model.linear import fast_linear
from relax_backends.model.prefix_tree import PrefixTree
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.optimizer import Optimizer
from relax_backends.trainer.trainer import TorchTrainer
from relax_core import Sample

PHASES = ("prefill", "decode", "backward", "optimizer")
# The gradient is read for its norm. Then it, the weight and two moments are read, and all but it are written.
_OPTIMIZER_BYTES = 8 * 4


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass(frozen=True)
class Machine:
    flops: float
    bandwidth: float

    def seconds(self, flops: float, moved: float) -> float:
        return max(flops / self.flops, moved / self.bandwidth)


def measure_machine(device: str, dtype: str) -> Machine:
    """The best seen, by either of torch's two libraries for products, and by a read or an update in place."""
    size = 2048 if device == "cpu" else 8192
    square = torch.randn(size, size, device=device, dtype=getattr(torch, dtype))
    product = min(_fastest(lambda: square @ square), _fastest(lambda: fast_linear(square, square)))
    large = torch.ones(2**28, device=device)
    bandwidth = max(large.nbytes / _fastest(large.sum), 2 * large.nbytes / _fastest(large.neg_))
    return Machine(2 * size**3 / product, bandwidth)


def _fastest(work: Callable[[], object]) -> float:
    def once() -> float:
        began = now()
        work()
        return now() - began

    return min(once() for _ in range(10))


def time_phases() -> Counter[str]:
    """Seconds in each phase, summed from now on. A forward pass that reads any prompt counts as prefill."""
    spent: Counter[str] = Counter()

    def clock(owner: type, method: str, phase_of: Callable[..., str]) -> None:
        original = getattr(owner, method)

        def timed(*args):
            began = now()
            result = original(*args)
            spent[phase_of(*args)] += now() - began
            return result

        setattr(owner, method, timed)

    clock(EmbeddedEngine, "_forward", lambda _, batch: "prefill" if batch.prefill else "decode")
    clock(TorchTrainer, "backward", lambda *_: "backward")
    clock(Optimizer, "step", lambda *_: "optimizer")
    return spent


def least_seconds(spec: ModelSpec, samples: Sequence[Sample], machine: Machine) -> Counter[str]:
    """For one step of a dense model. Each distinct prefix counts once, and only products and weights count.

    `backward` is the trainer's forward pass and the backward pass, which is twice that.
    """
    config, (layers, _, head_size) = spec.text_config, spec.cache_shape
    head = config.vocab_size * config.hidden_size
    body = spec.parameter_count - head * (1 if config.tie_word_embeddings else 2)
    weight_bytes = (body + head) * spec.dtype.itemsize

    tree = PrefixTree([sample.tokens[:-1] for sample in samples])
    # For each node: which of its response's tokens it predicts, or -1 inside the prompt.
    predicts = np.empty(len(tree), dtype=np.int64)
    for sample, path in zip(samples, tree.paths, strict=True):
        predicts[path] = np.maximum(np.arange(len(path)) - (len(path) - sample.response_length), -1)
    attention = 4 * layers * config.num_attention_heads * head_size * (tree.positions + 1)
    flops = 2.0 * body + attention + 2 * head * (predicts >= 0)

    least = Counter(prefill=machine.seconds(flops[predicts <= 0].sum(), weight_bytes))
    for token in range(1, predicts.max() + 1):
        paths = [path[predicts[path] <= token] for path in tree.paths if predicts[path[-1]] >= token]
        cached = len(np.unique(np.concatenate(paths))) * spec.cache_bytes_per_token
        least["decode"] += machine.seconds(flops[predicts == token].sum(), weight_bytes + cached)
    least["backward"] = machine.seconds(3 * flops.sum(), 3 * weight_bytes)
    least["optimizer"] = machine.seconds(0, _OPTIMIZER_BYTES * spec.parameter_count)
    return least
