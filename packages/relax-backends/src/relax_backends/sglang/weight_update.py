"""Packs weights for SGLang's servers: in flat buckets, under the names that its loader expects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from relax_backends.megatron.families import EMBEDDING, FUSED_EXPERTS, HEAD, thinker_name
from relax_backends.model.spec import ModelSpec
from relax_backends.probe import PROBE_NAME, Probe
from relax_core import NamedTensors

BUCKET_BYTES = 256 * 2**20
"""A server holds a whole bucket on each of its GPUs, beside its weights."""


def parameter_shapes(spec: ModelSpec) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in spec.skeleton.named_parameters(remove_duplicate=False)}


def largest_bucket(spec: ModelSpec, shapes: dict[str, torch.Size]) -> int:
    return max(_capacity(spec, shapes), max(shape.numel() for shape in shapes.values()) * spec.dtype.itemsize)


def _capacity(spec: ModelSpec, shapes: dict[str, torch.Size]) -> int:
    return min(BUCKET_BYTES, sum(shape.numel() for shape in shapes.values()) * spec.dtype.itemsize)


@dataclass(frozen=True)
class Bucket:
    """`tensors` are views that fill the bytes of `flat`, in order and without gaps."""

    flat: Tensor
    tensors: list[tuple[str, Tensor]]


class Buckets:
    """Reads one stream. `names` are the parameters read so far, and `probe` is set once it has arrived.

    `allocate` makes a buffer of so many bytes. Each bucket gets a new one, as a server may still be reading the last.
    """

    def __init__(
        self,
        tensors: NamedTensors,
        spec: ModelSpec,
        shapes: dict[str, torch.Size],
        allocate: Callable[[int], Tensor],
    ) -> None:
        self.names: set[str] = set()
        self.probe: Probe | None = None
        self._spec, self._shapes, self._allocate = spec, shapes, allocate
        self._capacity = _capacity(spec, shapes)
        self._tensors = self._read(tensors)
        self._waiting: tuple[str, Tensor] | None = None

    def take(self) -> Bucket | None:
        """The next bucket. A tensor is copied before the next is read, since a stream may reuse its memory."""
        flat, size = None, 0
        views: list[tuple[str, Tensor]] = []
        while item := self._waiting or next(self._tensors, None):
            (name, tensor), self._waiting = item, None
            dtype = self._spec.dtype if tensor.is_floating_point() else tensor.dtype
            stop = size + tensor.numel() * dtype.itemsize
            if flat is None:
                flat = self._allocate(max(stop, self._capacity))
            elif stop > len(flat) or size % dtype.itemsize:
                self._waiting = item
                break
            views.append((name, flat[size:stop].view(dtype).view(tensor.shape).copy_(tensor.detach())))
            size = stop
        return None if flat is None else Bucket(flat[:size], views)

    def _read(self, tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            if name == PROBE_NAME:
                self.probe = Probe.from_tensor(tensor)
            elif self._shapes.get(name) != tensor.shape:  # SGLang would skip it, and report success.
                raise ValueError(f"{self._spec.name} has no parameter {name} of shape {tuple(tensor.shape)}")
            else:
                self.names.add(name)
                yield from self._to_checkpoint_names(name, tensor)

    def _to_checkpoint_names(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if self._spec.architecture.model_type == "qwen3_omni_moe_thinker":
            name = f"thinker.{thinker_name(name)}"
        elif self._spec.architecture.model_type == "gemma3":
            if not name.startswith("model.language_model."):
                return  # It is served on text, with a tied head.
            name = name.replace("model.language_model.", "language_model.model.", 1)
        module, _, leaf = name.rpartition(".")
        config = self._spec.text_config
        if module.endswith(".mlp.experts") and leaf in FUSED_EXPERTS:
            parts = FUSED_EXPERTS[leaf]
            for index, expert in enumerate(tensor):
                for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                    yield f"{module}.{index}.{part}.weight", weight
            return
        yield name, tensor
        if config.model_type == "qwen3_moe" and config.tie_word_embeddings and name == EMBEDDING.format(body="model"):
            yield HEAD, tensor  # In SGLang this family's head is never tied.
