"""A Hugging Face model that stays on disk: its shapes, its rotary frequencies, and any block of its weights."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from relax_backends.library_errors import as_input_error
from relax_backends.megatron.families import EMBEDDING, FUSED_EXPERTS, HEAD, thinker_name
from relax_backends.model.file_names import WEIGHTS_INDEX
from relax_backends.model.spec import ModelSpec
from relax_backends.model.stored_weights import quantised_weights

_SINGLE = "model.safetensors"


class Pretrained:
    """Names and shapes are the model class's. From the hub, a rank downloads only the files that it reads."""

    def __init__(self, spec: ModelSpec) -> None:
        self._name, self._source = spec.name, spec.files
        skeleton = spec.skeleton
        self.shapes = {name: tuple(parameter.shape) for name, parameter in skeleton.named_parameters()}
        self.embedding = EMBEDDING.format(body=spec.language_model)
        rotary = type(skeleton.get_submodule(spec.language_model).rotary_emb)(spec.text_config)
        self.frequencies: Tensor = rotary.inv_freq.repeat(2)
        self.axes = _axes(rotary) if spec.media_family else torch.zeros(len(self.frequencies), dtype=torch.int64)
        """For each frequency, the M-RoPE axis whose positions it uses."""
        self.rotary_scale: float = rotary.attention_scaling
        self.padding_token: int | None = skeleton.get_input_embeddings().padding_idx
        self._files: dict[str, Path] = {}
        self._quantised = quantised_weights(spec)

    def read(self, name: str, index: Sequence[slice]) -> Tensor:
        """A block that spans at most one projection of one expert."""
        shape = self.shapes[name]
        with as_input_error(f"Cannot load the weights of {self._name}"):
            stem, _, last = name.rpartition(".")
            if last not in FUSED_EXPERTS or self._key(name):
                return self._block(name, shape, index)
            # Most files have a tensor for each projection of each expert.
            expert, rows, columns = index
            height = shape[1] // len(FUSED_EXPERTS[last])
            part, top = divmod(rows.start, height)
            name = f"{stem}.{expert.start}.{FUSED_EXPERTS[last][part]}.weight"
            return self._block(name, (height, shape[2]), (slice(top, top + rows.stop - rows.start), columns))[None]

    def close(self) -> None:
        self._quantised.clear()

    def _block(self, name: str, shape: tuple[int, ...], index: Sequence[slice]) -> Tensor:
        if (key := self._key(name)) is None:
            raise ValueError(f"it lacks {name}")
        stored = self._quantised.get(key) or self._open(self._weight_map[key]).get_slice(key)
        if len(shape) == 3 and tuple(stored.get_shape()) == (shape[0], shape[2], shape[1]) != shape:
            # Qwen3-VL's files have each expert transposed.
            transposed: Tensor = stored[index[0], index[2], index[1]]
            return transposed.mT
        if tuple(stored.get_shape()) != shape:
            raise ValueError(f"{key} has the shape {stored.get_shape()}, but config.json implies {list(shape)}")
        block: Tensor = stored[tuple(index)]
        return block

    def _key(self, name: str) -> str | None:
        # A base model saved alone has no prefix, and tied weights may be saved under either name.
        names = [name, *([HEAD] if name == self.embedding and HEAD not in self.shapes else [])]
        spellings = ((each, each.removeprefix("model."), thinker_name(each), *_wrapped(each)) for each in names)
        keys = (prefix + key for keys in spellings for key in keys for prefix in ("", "thinker."))
        return next((key for key in keys if key in self._weight_map), None)

    @cached_property
    def _weight_map(self) -> dict[str, str]:
        if self._source.has(_SINGLE):
            return dict.fromkeys(self._open(_SINGLE).keys(), _SINGLE)
        if index := self._source.read_json(WEIGHTS_INDEX):
            return dict(index["weight_map"])
        raise ValueError(f"Megatron needs {_SINGLE} or {WEIGHTS_INDEX}")

    def _open(self, file: str) -> Any:
        """It is mapped anew for each block, so that the pages of earlier blocks do not stay resident."""
        if file not in self._files:
            self._files[file] = self._source.fetch_weights([file])[0]
        return safe_open(self._files[file], "pt")


def _wrapped(name: str) -> tuple[str, str]:
    """A language model's parameter in the files of Mistral 3, and in those of Qwen3.5, even with no vision tower."""
    bare = name.replace("model.language_model.", "model.", 1)
    return f"language_model.{bare}", bare.replace("model.", "model.language_model.", 1)


def _axes(rotary: Any) -> Tensor:
    count = len(rotary.inv_freq)
    if not hasattr(rotary, "mrope_section"):
        return torch.zeros(2 * count, dtype=torch.int64)
    axes: Tensor = rotary.recomposition_frequencies(torch.arange(3)[:, None].repeat(1, count))
    return axes
