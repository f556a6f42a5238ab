"""Tensors that are stored as blocks, under keys such as `NAME[0:4,8:16]`, in any of a checkpoint's shards."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Box = tuple[tuple[int, int], ...]
"""A start and a stop in each dimension."""


def block_key(name: str, box: Box) -> str:
    return f"{name}[{','.join(f'{start}:{stop}' for start, stop in box)}]"


@dataclass(frozen=True)
class BlockTensor:
    """Is read in float32, as a slice of a safetensors file is. Only the blocks that an index reaches are read."""

    shape: tuple[int, ...]
    blocks: Sequence[tuple[Box, Any]]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        given = () if index is ... else index
        wanted = [
            range(size)[given[axis] if axis < len(given) else slice(None)] for axis, size in enumerate(self.shape)
        ]
        result = torch.empty([len(span) for span in wanted], dtype=torch.float32)
        for box, stored in self.blocks:
            source, target = [], []
            for (start, stop), span in zip(box, wanted, strict=True):
                if (first := max(start, span.start)) >= (last := min(stop, span.stop)):
                    break
                source.append(slice(first - start, last - start))
                target.append(slice(first - span.start, last - span.start))
            else:
                result[tuple(target)] = stored[tuple(source) or ...]
        return result


def block_tensors(files: Iterable[Any]) -> dict[str, BlockTensor]:
    """The tensors whose blocks are in these open safetensors files. Raises ValueError if blocks are missing."""
    found: dict[str, list[tuple[Box, Any]]] = defaultdict(list)
    for file in files:
        for key in file.keys():  # noqa: SIM118
            name, _, spans = key.removesuffix("]").rpartition("[")
            if not name:
                raise ValueError(f"{key} names no block, so its file or trainer.json is damaged")
            box = tuple((int(start), int(stop)) for start, stop in (s.split(":") for s in spans.split(",") if s))
            if (stored := file.get_slice(key)).get_shape() != [stop - start for start, stop in box]:
                raise ValueError(f"{key} has the shape {stored.get_shape()}")
            found[name].append((box, stored))
    tensors = {}
    for name, blocks in sorted(found.items()):
        shape = tuple(max(stop for _, stop in spans) for spans in zip(*(box for box, _ in blocks), strict=True))
        if sum(math.prod(stored.get_shape()) for _, stored in blocks) < math.prod(shape):
            raise ValueError(f"it lacks a block of {name}")
        tensors[name] = BlockTensor(shape, blocks)
    return tensors
