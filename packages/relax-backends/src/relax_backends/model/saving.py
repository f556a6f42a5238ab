"""A loaded model as the folder that it came from, with the weights that it has now."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from relax_backends.library_errors import blaming
from relax_backends.model.companions import save_companions, write_json
from relax_backends.model.files import CODE_FILES, CONFIG, WEIGHTS_INDEX
from relax_backends.model.spec import ModelSpec
from relax_core import RunError

_TYPE_KEYS = ("dtype", "torch_dtype")


def export_dtype(stored: torch.dtype, computed: torch.dtype | None) -> torch.dtype:
    """The model's own type if training computed in it. Otherwise it would round away what the policy learned."""
    return stored if stored is computed else torch.float32


def save_model(
    spec: ModelSpec,
    module: Any,
    directory: Path,
    *,
    dtype: torch.dtype | None = None,
    computed: torch.dtype | None = None,
    stop_token_ids: Collection[int] = (),
) -> None:
    """Rewrite the model's own files one at a time, so what `module` never loaded, such as a vision tower, is kept.

    Without `dtype`, the type is `export_dtype`'s for weights that training `computed` with in that type.
    """
    sources = spec.files.fetch_weights()
    stored = _stored_dtype(sources)
    dtype = dtype or export_dtype(stored, computed)
    current = revert_weight_conversion(module, dict(module.named_parameters(remove_duplicate=False)))
    # By memory and not by name, as the files may hold tied weights under any one of their names.
    unplaced = {(weight.data_ptr(), weight.numel()): name for name, weight in current.items()}
    directory.mkdir(parents=True, exist_ok=True)
    homes: dict[str, str] = {}
    total = 0
    for number, source in enumerate(sources, 1):
        tensors = _read(source)
        for key, old in tensors.items():
            new = _counterpart(key, old, current, module.base_model_prefix)
            unplaced.pop((new.data_ptr(), new.numel()), None)
            # A model in its own type may keep a few tensors, such as a router's bias, in a wider one.
            kind = dtype if old.is_floating_point() and dtype is not stored else old.dtype
            # A copy, as safetensors refuses tied weights that share memory.
            tensors[key] = new.detach().to(kind, copy=True, memory_format=torch.contiguous_format)
        name = f"model-{number:05}-of-{len(sources):05}.safetensors" if len(sources) > 1 else "model.safetensors"
        save_file(tensors, directory / name, {"format": "pt"})
        homes |= dict.fromkeys(tensors, name)
        total += sum(tensor.nbytes for tensor in tensors.values())
    if unplaced:
        raise RunError(f"The files of {spec.name} have no place for {min(unplaced.values())}, so it is not exported.")
    if len(sources) > 1:
        write_json(directory / WEIGHTS_INDEX, {"metadata": {"total_size": total}, "weight_map": homes})
    _save_config(spec, directory, dtype)
    save_companions(spec, directory, stop_token_ids)


def _read(file: Path) -> dict[str, Tensor]:
    """Mapped from the file, so a tensor is read only when it is used."""
    with blaming(f"Cannot read {file}"):
        if file.suffix == ".safetensors":
            return load_file(file)
        return dict(torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file)))


def _stored_dtype(files: list[Path]) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter()
    for file in files:
        for tensor in _read(file).values():
            counts[tensor.dtype] += tensor.numel()
    return counts.most_common(1)[0][0]


def _counterpart(key: str, old: Tensor, current: Mapping[str, Tensor], prefix: str) -> Tensor:
    """`old` itself if the module has none. transformers adds or drops the body's prefix as it loads a file."""
    for name in (key, f"{prefix}.{key}", key.removeprefix(f"{prefix}.")):
        if (new := current.get(name)) is None:
            continue
        if new.ndim == 3 and new.shape != old.shape:  # Files have a layer's fused experts either way round.
            new = new.mT
        if new.shape == old.shape:
            return new
    return old


def _save_config(spec: ModelSpec, directory: Path, dtype: torch.dtype) -> None:
    def retyped(stated: Any) -> Any:
        if not isinstance(stated, dict):
            return stated
        return {key: name if value and key in _TYPE_KEYS else retyped(value) for key, value in stated.items()}

    name = str(dtype).removeprefix("torch.")
    config = retyped(spec.files.read_json(CONFIG))
    config.pop("transformers_weights", None)
    write_json(directory / CONFIG, config)
    for code in spec.files.find(CODE_FILES, needed=False) if "auto_map" in config else ():
        (directory / code).write_bytes((spec.files.folder / code).read_bytes())
