"""LoRA on the fused experts of a mixture-of-experts layer. Each expert has its own pair of matrices.

peft's layer for them wraps the experts and rebuilds all their weights in each forward pass, so it is not used.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MATRICES = ("gate_up_proj", "down_proj")


class ExpertAdapter(nn.Module):
    """The adapters of one of `MATRICES`, which the experts module holds as `lora_NAME`."""

    use_initial = False
    """While True, the experts compute what they did before training."""

    def __init__(self, experts: int, outputs: int, inputs: int, rank: int, scale: float) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(experts, rank, inputs))
        self.up = nn.Parameter(torch.empty(experts, outputs, rank))
        self.scale = scale

    def save_initial(self, down: Tensor, up: Tensor) -> None:
        """Keep the initial matrices of an adapter that does not start at zero."""
        self.register_buffer("initial_down", down, persistent=False)
        self.register_buffer("initial_up", up, persistent=False)


def expert_adapter(experts: nn.Module, name: str) -> tuple[Tensor, Tensor, float] | None:
    """The active `down` [experts, rank, inputs], `up` [experts, outputs, rank] and scale of one of `MATRICES`."""
    adapter: Any = getattr(experts, f"lora_{name}", None)
    if adapter is None:
        return None
    if not adapter.use_initial:
        return adapter.down, adapter.up, adapter.scale
    return (adapter.initial_down, adapter.initial_up, adapter.scale) if hasattr(adapter, "initial_down") else None


def is_fused_experts(module: nn.Module) -> bool:
    """Whether transformers' experts interface describes the module as two matrices with a gate between them."""
    return getattr(module, "has_gate", False) and not getattr(module, "has_post_expert_norm", True)


def expert_weights(experts: Any, name: str) -> Tensor:
    """A view of one of `MATRICES` as [experts, outputs, inputs]."""
    weights: Tensor = getattr(experts, name)
    return weights.mT if experts.is_transposed else weights


def add_expert_adapter(experts: nn.Module, name: str, rank: int, scale: float) -> None:
    """Add uninitialised adapters to one of `MATRICES`, and make the module's forward pass use them."""
    count, outputs, inputs = expert_weights(experts, name).shape
    experts.add_module(f"lora_{name}", ExpertAdapter(count, outputs, inputs, rank, scale))
    experts.forward = partial(_forward, experts)


def _forward(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`hidden` is [tokens, hidden]. The `chosen` experts and their `weights` are [tokens, top k]."""
    ascending, order = chosen.flatten().sort(stable=True)
    counts = ascending.bincount(minlength=len(experts.down_proj)).tolist()
    gate_up = _project(experts, "gate_up_proj", hidden[order // chosen.shape[1]], counts)
    outputs = _project(experts, "down_proj", experts._apply_gate(gate_up), counts)
    by_token = torch.empty_like(outputs).index_copy(0, order, outputs).unflatten(0, chosen.shape)
    mixed: Tensor = (by_token * weights[..., None]).sum(1)
    return mixed.to(hidden.dtype)


def _project(experts: Any, name: str, rows: Tensor, counts: list[int]) -> Tensor:
    """`rows` are sorted by expert, and `counts` says how many each has."""

    def multiply(inputs: Tensor, matrices: Tensor) -> Tensor:
        pairs = zip(inputs.split(counts), matrices.unbind(), strict=True)
        return torch.cat([functional.linear(part, matrix) for part, matrix in pairs if len(part)])

    outputs = multiply(rows, expert_weights(experts, name))
    if experts.has_bias:
        repeats = torch.tensor(counts, device=rows.device)
        outputs = outputs + getattr(experts, f"{name}_bias").repeat_interleave(repeats, 0, output_size=len(rows))
    if adapter := expert_adapter(experts, name):
        down, up, scale = adapter
        outputs = outputs.add(multiply(multiply(rows, down), up), alpha=scale)
    return outputs
