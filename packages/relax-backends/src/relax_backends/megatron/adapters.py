"""LoRA on Megatron's linear layers, with the torch trainer's adapters: a pair for each Hugging Face projection.

Of each pair, the matrix on the side that tensor parallelism splits is split in the same way, and the other is
replicated. So the ranks exchange only activations that are as narrow as the adapters' rank.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from relax_backends.megatron.families import Split
from relax_backends.megatron.library import tensor_parallel
from relax_backends.megatron.process_groups import ProcessGroups
from relax_backends.megatron.shards import Shapes, Shard, WeightMapper
from relax_backends.model.adapters import adapter_keys


@dataclass(frozen=True)
class _Target:
    """One of Megatron's weights, and this rank's blocks of each adapted projection that is fused in it."""

    weight: Tensor
    blocks: Mapping[str, Sequence[Shard]]
    split: Split
    expert: tuple[tuple[int, int], ...]
    """The expert's span, or nothing."""


class _Adapter(nn.Module):
    """The adapters of one weight. `shard_map` says which blocks of them this rank has."""

    def __init__(self, target: _Target, shapes: Shapes, sequence_parallel: bool) -> None:
        super().__init__()
        self.target, self.shard_map = target, dict[Tensor, list[Shard]]()
        self.downs, self.ups = nn.ParameterList(), nn.ParameterList()
        self._sequence_parallel = sequence_parallel and not target.expert
        self._heights: list[int] = []
        splits_columns, width = target.split is Split.COLUMNS, target.weight.shape[1]
        rows: list[int] = []
        for source, blocks in target.blocks.items():
            down, up = adapter_keys(source)
            rank = shapes[down][-2]
            columns = blocks[0].box[-1] if splits_columns else (0, width)
            shard = Shard(down, (*target.expert, (0, rank), columns), 0)
            self._add(self.downs, (rank, width), [shard], is_split=splits_columns)
            tops = [0, *accumulate(block.shape[-2] for block in blocks)]
            self._heights.append(tops[-1])
            # With more ranks than key-value heads, a rank may have no rows of a projection.
            if blocks:
                shards = [
                    Shard(up, (*b.box[:-1], (0, rank)), top * rank) for b, top in zip(blocks, tops, strict=False)
                ]
                self._add(self.ups, (tops[-1], rank), shards, is_split=target.split not in (Split.COLUMNS, Split.NONE))
            rows += (row for b in blocks for row in range(b.offset // width, (b.offset + b.size) // width))
        self.rows: Tensor
        self.register_buffer("rows", torch.tensor(rows, dtype=torch.int64, device=target.weight.device))

    def matrices(self) -> tuple[Tensor, Tensor]:
        """All the projections' adapters as one down and one up matrix, whose product has the weight's shape."""
        ups, (first, *_) = iter(self.ups), self.downs
        parts = [next(ups) if height else first.new_zeros(0, len(first)) for height in self._heights]
        stacked: Tensor = torch.block_diag(*parts)
        up = stacked.new_zeros(len(self.target.weight), stacked.shape[1]).index_copy(0, self.rows, stacked)
        return torch.cat(list(self.downs)), up

    def _add(self, to: nn.ParameterList, shape: tuple[int, int], shards: list[Shard], *, is_split: bool) -> None:
        parameter: Any = nn.Parameter(self.target.weight.new_empty(shape))
        # By these, Megatron knows over which ranks to sum its gradient, and whether to count it once in the norm.
        parameter.allreduce = getattr(self.target.weight, "allreduce", True)
        parameter.tensor_model_parallel = is_split
        parameter.sequence_parallel = self._sequence_parallel and not is_split
        to.append(parameter)
        self.shard_map[parameter] = shards


class Adapters:
    """Adds uninitialised adapters to `module`. `shapes` are those of the whole model's adapters."""

    def __init__(self, module: Any, mapper: WeightMapper, groups: ProcessGroups, shapes: Shapes, scale: float) -> None:
        self._groups, self._scale, self._config = groups, scale, module.config
        self._enabled = True
        self._by_weight: dict[Tensor, _Adapter] = {}
        by_layer: dict[nn.Module, list[_Adapter]] = {}
        for name, weight in list(module.decoder.named_parameters(prefix="decoder")):
            if target := _target(name, weight, mapper, shapes):
                self._by_weight[weight] = adapter = _Adapter(target, shapes, self._config.sequence_parallel)
                by_layer.setdefault(module.get_submodule(name.rpartition(".")[0]), []).append(adapter)
        for layer, adapters in by_layer.items():
            # As submodules, they are covered by Megatron's gradient buffers and optimizers.
            layer.adapters = nn.ModuleList(adapters)
            if adapters[0].target.split is Split.NONE:
                # The shared expert's gate is one row, which Megatron multiplies by without a layer of its own.
                parametrize.register_parametrization(layer, "gate_weight", _Call(self._gate), unsafe=True)
            else:
                hook = self._add_to_experts if adapters[0].target.expert else self._add_to_dense
                layer.register_forward_hook(partial(hook, adapters))

    @property
    def shard_map(self) -> dict[Tensor, list[Shard]]:
        return {local: shards for adapter in self._by_weight.values() for local, shards in adapter.shard_map.items()}

    @property
    def adapted(self) -> dict[Tensor, list[Shard]]:
        """The base model's weights that have adapters, each with its adapted blocks."""
        return {
            weight: [block for blocks in adapter.target.blocks.values() for block in blocks]
            for weight, adapter in self._by_weight.items()
        }

    @torch.no_grad()
    def merged(self, weight: Tensor) -> Tensor:
        """One of `adapted` with its adapters merged in. This rank has all that it needs for that."""
        down, up = self._by_weight[weight].matrices()
        return torch.addmm(weight.float(), up.float(), down.float(), alpha=self._scale).to(weight.dtype)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        self._enabled = False
        try:
            yield
        finally:
            self._enabled = True

    def _gate(self, weight: Tensor) -> Tensor:
        down, up = self._by_weight[weight].matrices()
        return torch.addmm(weight, up, down, alpha=self._scale) if self._enabled else weight

    def _add_to_dense(self, adapters: list[_Adapter], layer: Any, inputs: Any, outputs: Any) -> Any:
        if not self._enabled:
            return None
        (adapter,), (output, bias), group = adapters, outputs, self._groups.tensor
        down, up = adapter.matrices()
        narrow = functional.linear(self._normalised(layer, inputs[0]), down)
        by_sequence = self._config.sequence_parallel
        if adapter.target.split is not Split.COLUMNS:
            gather = tensor_parallel.gather_from_sequence_parallel_region
            exchange = gather if by_sequence else tensor_parallel.copy_to_tensor_model_parallel_region
        elif by_sequence:
            exchange = tensor_parallel.reduce_scatter_to_sequence_parallel_region
        else:
            exchange = tensor_parallel.reduce_from_tensor_model_parallel_region
        return output.add(functional.linear(exchange(narrow, group=group), up), alpha=self._scale), bias

    def _add_to_experts(self, adapters: list[_Adapter], _layer: Any, inputs: Any, outputs: Any) -> Any:
        """A plain layer has one expert. TransformerEngine's has all of this rank's, and is told each one's rows."""
        if not self._enabled:
            return None
        # The ranks that share an expert see the same tokens, and Megatron sums their outputs later. So each gets
        # only a part of the replicated matrix's gradient.
        summed = partial(tensor_parallel.copy_to_tensor_model_parallel_region, group=self._groups.expert_tensor)
        by_expert = inputs[0].split([int(count) for count in inputs[1]]) if len(adapters) > 1 else inputs[:1]
        changes = []
        for adapter, rows in zip(adapters, by_expert, strict=True):
            down, up = adapter.matrices()
            down, up = (down, summed(up)) if adapter.target.split is Split.COLUMNS else (summed(down), up)
            changes.append(functional.linear(functional.linear(rows, down), up))
        return outputs[0].add(torch.cat(changes), alpha=self._scale), outputs[1]

    def _normalised(self, layer: Any, hidden: Tensor) -> Tensor:
        """TransformerEngine's layers include the norm before them, and do not return its output."""
        if (weight := getattr(layer, "layer_norm_weight", None)) is None:
            return hidden
        weight = weight.float() + self._config.layernorm_zero_centered_gamma
        return functional.rms_norm(hidden.float(), weight.shape, weight, self._config.layernorm_epsilon).to(
            hidden.dtype
        )


class _Call(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward = function


def _target(name: str, weight: Tensor, mapper: WeightMapper, shapes: Shapes) -> _Target | None:
    split, sources = mapper.sources(name)
    if weight.ndim != 2 or not (adapted := [source for source in sources if adapter_keys(source)[0] in shapes]):
        return None
    shards = mapper.shards(name, weight.shape)
    blocks = {source: [shard for shard in shards if shard.name == source] for source in adapted}
    return _Target(weight, blocks, split, shards[0].box[:-2])
