"""The fast path's operations on a CPU, in float32."""

import numpy as np
import torch
from torch import Tensor

from relax_backends.kernels.cpu import rows as row_kernels
from relax_backends.kernels.cpu import vocabulary
from relax_backends.kernels.cpu.paged_attention import attend_to_tiles
from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.tables import DecodeTables, KvCache

_GRADIENT_SHARES = 16


def _rows(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.numpy(force=True).reshape(-1, tensor.shape[-1]) for tensor in tensors]


def _copied(weight: Tensor) -> Tensor:
    """FSDP frees a weight by resizing its storage, which torch forbids once numpy has seen it."""
    return weight.detach().clone()


class CpuKernels(Kernels):
    name = "cpu"

    def norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        output, scale = torch.empty_like(hidden), hidden.new_empty((*hidden.shape[:-1], 1))
        row_kernels.norm(*_rows(hidden), _copied(weight), epsilon, *_rows(output, scale))
        return output, scale

    def norm_backward(self, grad: Tensor, hidden: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        grad_hidden, grad_weights = torch.empty_like(hidden), hidden.new_zeros((_GRADIENT_SHARES, len(weight)))
        row_kernels.norm_backward(*_rows(grad, hidden), _copied(weight), *_rows(scale, grad_hidden), grad_weights)
        return grad_hidden, grad_weights.sum(0)

    def rotate(self, states: Tensor, cos: Tensor, sin: Tensor, inverse: bool = False) -> Tensor:
        output, shape = torch.empty_like(states), (*states.shape[:2], 2, -1)
        halves = [tensor.numpy(force=True).reshape(shape) for tensor in (states, output)]
        row_kernels.rotate(halves[0], cos, sin, -1.0 if inverse else 1.0, halves[1])
        return output

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        row_kernels.swiglu(*_rows(gate, up, output := torch.empty_like(gate)))
        return output

    def swiglu_backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grad_up, output = torch.empty_like(gate), torch.empty_like(gate)
        row_kernels.swiglu_backward(*_rows(grad, gate, up, grad_up, output))
        return grad, grad_up, output

    def score(self, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        vocabulary.score(logits, targets, float(temperature), scores := logits.new_empty((3, len(logits))))
        return scores

    def score_backward(
        self, grad: Tensor, logits: Tensor, targets: Tensor, temperature: float, scores: Tensor
    ) -> Tensor:
        vocabulary.score_backward(grad, logits, targets, float(temperature), scores)
        return logits

    def draw(self, logits: Tensor, rows: Tensor, temperatures: Tensor, draws: Tensor) -> Tensor:
        vocabulary.draw(logits, rows, temperatures, draws, drawn := logits.new_empty((2, len(rows))))
        return drawn

    def decode_attention(self, query: Tensor, cache: KvCache, layer: int, tables: DecodeTables) -> Tensor:
        rows, heads, size = query.shape
        states = np.zeros((rows, heads, size + 2), dtype=np.float32)
        states[..., size] = -1e30
        for tiles in (tables.shared, tables.own):
            attend_to_tiles(size)(query, *cache.layers[layer], tables.page_table, tiles, states)
        return torch.from_numpy(states[..., :size] / states[..., size + 1 :])
