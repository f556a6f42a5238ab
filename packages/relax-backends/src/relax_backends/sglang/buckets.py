"""Groups a stream of weights into buckets, under the names that SGLang's loader expects."""

from collections.abc import Iterator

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


class Buckets:
    """Reads one stream. `names` are the parameters read so far, and `probe` is set once it has arrived."""

    def __init__(self, tensors: NamedTensors, spec: ModelSpec, shapes: dict[str, torch.Size]) -> None:
        self.names: set[str] = set()
        self.probe: Probe | None = None
        self._spec, self._shapes = spec, shapes
        self._tensors = self._read(tensors)

    def take(self) -> list[tuple[str, Tensor]]:
        """The next bucket of contiguous host tensors, which is empty at the end."""
        bucket, size = [], 0
        for name, tensor in self._tensors:
            dtype = self._spec.dtype if tensor.is_floating_point() else tensor.dtype
            bucket.append((name, tensor.detach().to("cpu", dtype).contiguous()))
            if (size := size + tensor.nbytes) >= BUCKET_BYTES:
                break
        return bucket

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
