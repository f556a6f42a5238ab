"""A model that stays on disk, and gives any rows of its weights under the names and shapes of the model's class."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from relax_backends.library_errors import as_input_error
from relax_backends.model.spec import ModelSpec
from relax_backends.model.stored_weights import StoredWeight, UnmappedWeight, unmapped_weights
from relax_core import InputError, RunError

_COMPARED_ROWS = 1024
_Stored = dict[str, list[StoredWeight | UnmappedWeight]]


@dataclass(eq=False)
class _Source:
    """The stored tensors of one weight, or of the few that one of transformers' converters makes together."""

    name: str
    converter: Any = None
    tensors: _Stored = field(default_factory=lambda: defaultdict(list))

    keys: list[str] = field(default_factory=list)

    @property
    def stacks_experts(self) -> bool:
        """Whether each row of the result comes from one stored tensor of each kind."""
        first, *later = self.converter.operations
        return (
            type(first) is MergeModulelist
            and first.dim == 0
            and all(type(operation) is Concatenate and operation.dim > 0 for operation in later)
        )


class StoredModel:
    """`module` has its buffers on the host, and its parameters on the meta device.

    It follows transformers' own renamings and conversions, so it reads whatever `from_pretrained` does.
    """

    def __init__(self, spec: ModelSpec, dtype: torch.dtype) -> None:
        self._spec = spec
        with torch.device("meta"):
            self.module: Any = spec.model_class.from_config(deepcopy(spec.architecture), dtype=dtype)
        self._shapes = {name: tensor.shape for name, tensor in self.module.state_dict().items()}
        with self._reading():
            self._sources = self._find_sources()
            self._follow_ties()
        if missing := sorted(dict(self.module.named_parameters()).keys() - self._sources.keys()):
            raise InputError(f"{spec.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
        self._load_buffers(dtype)

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """In the type that the files store. Only a weight that must be converted whole is read whole."""
        with self._reading():
            return self._read(name, rows)

    def stored_form(self, changed: Collection[str], read: Callable[[str], Tensor]) -> Callable[[str], Tensor | None]:
        """Gives what the files would hold under a key, were the `changed` weights as `read` gives them.

        The result is None for a key that they leave alone.
        """
        first_names = {parameter: name for name, parameter in self.module.named_parameters()}
        tied_to = {name: first_names[each] for name, each in self.module.named_parameters(remove_duplicate=False)}
        names: dict[_Source, list[str]] = defaultdict(list)
        for name in tied_to.keys() & self._sources.keys():
            names[self._sources[name]].append(name)
        by_key = {key: s for s in names if any(tied_to[name] in changed for name in names[s]) for key in s.keys}

        def current(name: str) -> Tensor:
            return read(tied_to[name]) if tied_to[name] in changed else self.read(name)

        @lru_cache(2)  # A file alternates between the pieces of a layer's two matrices of experts.
        def reverted(source: _Source) -> Any:
            self.module._weight_conversions = [*self._renamings, source.converter]
            return revert_weight_conversion(self.module, {name: current(name) for name in names[source]})

        def stored(key: str) -> Tensor | None:
            if (source := by_key.get(key)) is None:
                return None
            if source.converter is None:
                return current(source.name)
            # transformers may add or drop this prefix when it loads a file.
            prefix = f"{self.module.base_model_prefix}."
            found: dict[str, Tensor] = reverted(source)
            for spelling in filter(found.__contains__, (key, prefix + key, key.removeprefix(prefix))):
                return found[spelling]
            raise RunError(f"The files of {self._spec.name} have no place for {source.name}, so it is not exported.")

        return stored

    def _reading(self) -> Any:
        return as_input_error(f"Cannot load the weights of {self._spec.name}")

    def _read(self, name: str, rows: slice) -> Tensor:
        source, shape = self._sources[name], self._shapes[name]
        if source.converter is None:
            ((stored, *_),) = source.tensors.values()
            found = tuple(stored.shape)
        elif source.stacks_experts:
            if counts := {len(each) for each in source.tensors.values()} - {shape[0]}:
                raise ValueError(f"{name} has {counts.pop()} experts, but config.json implies {shape[0]}")
            # A rank with no experts still converts one, for its shape.
            stored = self._convert(source, {kind: each[rows] or each[:1] for kind, each in source.tensors.items()})[
                name
            ]
            found, rows = (shape[0], *stored.shape[1:]), slice(len(range(shape[0])[rows]))
        else:
            stored = self._convert(source, source.tensors)[name]
            found = tuple(stored.shape)
        if found != shape:
            raise ValueError(f"{name} has the shape {list(found)}, but config.json implies {list(shape)}")
        return stored[rows if shape else ...]

    def _convert(self, source: _Source, tensors: _Stored, *, meta: bool = False) -> Any:
        converter = deepcopy(source.converter)
        for kind, each in tensors.items():
            for stored in each:
                tensor = torch.empty(stored.shape, device="meta") if meta else stored[...]
                converter.add_tensor(source.name, kind, kind, tensor)
        converted = converter.convert(source.name, model=self.module, config=self.module.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def _find_sources(self) -> dict[str, _Source]:
        mapping = get_model_conversion_mapping(self.module)
        renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        prefix, known = self.module.base_model_prefix, self._shapes
        sources: dict[str, _Source] = {}
        for key, stored in sorted(unmapped_weights(self._spec).items(), key=lambda item: dot_natural_key(item[0])):
            name, pattern = rename_source_key(key, renamings, converters, prefix, known)
            if name not in known and key in known:
                name, pattern = rename_source_key(key, [], [], prefix, known)
            if name in known:
                source = sources.setdefault(name, _Source(name, by_pattern[pattern] if pattern else None))
                source.tensors[pattern or name].append(stored)
                source.keys.append(key)
        self._renamings = [renaming for renaming in renamings if renaming.was_used()]
        # A converter that splits a tensor is filed under its first result alone.
        for source in [each for each in sources.values() if each.converter and not each.stacks_experts]:
            sources |= dict.fromkeys(self._convert(source, source.tensors, meta=True), source)
        return sources

    def _follow_ties(self) -> None:
        """Tied weights may be stored under either name. Like transformers, this unties two that are stored unequal."""
        first_names: dict[Tensor, str] = {}
        for name, parameter in list(self.module.named_parameters(remove_duplicate=False)):
            if (first := first_names.setdefault(parameter, name)) == name or name not in self._sources:
                continue
            if first not in self._sources:
                self._sources[first] = self._sources[name]
            elif not self._are_equal(first, name):
                owner, _, attribute = name.rpartition(".")
                setattr(self.module.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(parameter)))

    def _are_equal(self, first: str, second: str) -> bool:
        spans = (slice(top, top + _COMPARED_ROWS) for top in range(0, self._shapes[first][0], _COMPARED_ROWS))
        return all(torch.equal(self._read(first, rows).float(), self._read(second, rows).float()) for rows in spans)

    def _load_buffers(self, dtype: torch.dtype) -> None:
        """transformers computes those that are not stored, such as rotary frequencies, as it initialises weights."""
        wide = [pattern.replace("*", ".*") for pattern in self.module._get_dtype_plan(dtype)]
        for name, buffer in list(self.module.named_buffers(remove_duplicate=False)):
            owner, _, attribute = name.rpartition(".")
            is_wide = name in self._sources and any(re.search(pattern, name) for pattern in wide)
            on_host = torch.zeros_like(buffer, device="cpu", dtype=torch.float32 if is_wide else None)
            setattr(self.module.get_submodule(owner), attribute, on_host)
        for part in self.module.modules():
            part._is_hf_initialized = False
        self.module.initialize_weights()
        optional = self.module._keys_to_ignore_on_load_missing or ()
        for name, buffer in self.module.named_buffers(remove_duplicate=False):
            if name in self._sources:
                buffer.copy_(self.read(name))
            elif name in self._shapes and not any(re.search(pattern, name) for pattern in optional):
                raise InputError(f"{self._spec.name} lacks its weight {name}.")
