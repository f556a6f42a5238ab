"""Saves a model in the same Hugging Face layout as the folder that it came from, but never quantised."""

import json
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from relax_backends.model import file_names
from relax_backends.model.files import ModelFiles, source_of, tokenizer_source
from relax_backends.model.quantisation import CONFIG_KEY
from relax_backends.model.spec import ModelSpec
from relax_backends.model.stored_weights import StoredWeight, stored_shards
from relax_core import RunError

_TYPE_KEYS = ("dtype", "torch_dtype")
# These may hold a chat template too. Some tools read only these, and some read them first.
_CONFIGS_WITH_TEMPLATE = ("tokenizer_config.json", "chat_template.json", "processor_config.json")


def export_dtype(stored: torch.dtype, computed: torch.dtype | None) -> torch.dtype:
    """The stored dtype if training computed in it. Otherwise float32, since rounding would erase small updates."""
    return stored if stored is computed else torch.float32


def save_model(
    spec: ModelSpec,
    changed: Callable[[str], Tensor | None],
    directory: Path,
    *,
    dtype: torch.dtype | None = None,
    computed: torch.dtype | None = None,
    stop_token_ids: Collection[int] = (),
) -> None:
    """Rewrite the model's own files one at a time, with what `changed` gives for a key in place of its tensor.

    `computed` is the dtype that training computed in. `dtype` defaults to the choice of `export_dtype`.
    """
    shards = stored_shards(spec)
    stored = _stored_dtype(shards)
    dtype = dtype or export_dtype(stored, computed)
    directory.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    total, count = 0, len(shards)
    for number in range(1, count + 1):
        tensors = {}
        # Let go of each shard once it is written, which unmaps its file.
        for key, old in shards.pop(0).items():
            new = old[...] if (new := changed(key)) is None else new
            if new.ndim == 3 and new.shape != old.shape:  # Some files store fused experts transposed.
                new = new.mT
            if new.shape != old.shape:
                raise RunError(f"{key} of {spec.name} has another shape than what was trained, so it is not exported.")
            # If the dtype is unchanged, each tensor keeps its own: a router's bias, say, may be stored wider.
            kind = old.dtype if isinstance(old, Tensor) and (dtype is stored or not old.is_floating_point()) else dtype
            # Copy, because safetensors refuses tied weights that share memory.
            tensors[key] = new.detach().to(kind, copy=True, memory_format=torch.contiguous_format)
        name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
        save_file(tensors, directory / name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
        total += sum(tensor.nbytes for tensor in tensors.values())
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        _write_json(directory / file_names.WEIGHTS_INDEX, index)
    _save_config(spec, directory, dtype)
    save_tokenizer_files(spec, directory, stop_token_ids)


def _stored_dtype(shards: list[dict[str, StoredWeight]]) -> torch.dtype:
    """The commonest dtype among the weights that are not quantised."""
    counts: Counter[torch.dtype] = Counter()
    for weight in (weight for shard in shards for weight in shard.values() if isinstance(weight, Tensor)):
        counts[weight.dtype] += weight.numel()
    return counts.most_common(1)[0][0]


def _save_config(spec: ModelSpec, directory: Path, dtype: torch.dtype) -> None:
    def retyped(stated: Any) -> Any:
        if not isinstance(stated, dict):
            return stated
        kept = {key: value for key, value in stated.items() if key != CONFIG_KEY}
        return {key: name if value and key in _TYPE_KEYS else retyped(value) for key, value in kept.items()}

    name = str(dtype).removeprefix("torch.")
    config = retyped(spec.files.read_json(file_names.CONFIG))
    config.pop("transformers_weights", None)
    _write_json(directory / file_names.CONFIG, config)
    for code in spec.files.find(file_names.CODE, needed=False) if "auto_map" in config else ():
        (directory / code).write_bytes((spec.files.folder / code).read_bytes())


def save_tokenizer_files(spec: ModelSpec, directory: Path, stop_token_ids: Collection[int] = ()) -> None:
    """Copy the original files, so that the same tools can read the export, and set the template and stop tokens."""
    template = spec.tokenizer.chat_template
    has_several = isinstance(template, dict)
    templates = [name for name in file_names.TEMPLATE if has_several or "/" not in name]
    _copy(tokenizer_source(spec.sources), [*file_names.TOKENIZER, *file_names.VOCABULARY, *templates], directory)
    _copy(source_of(spec.sources, file_names.PROCESSOR), file_names.PROCESSOR, directory)
    if template and not has_several:
        (directory / "chat_template.jinja").write_text(template, encoding="utf-8")
        for file in filter(Path.is_file, (directory / name for name in _CONFIGS_WITH_TEMPLATE)):
            if (stated := json.loads(file.read_bytes())).get("chat_template", template) != template:
                _write_json(file, stated | {"chat_template": template})
    _write_json(directory / file_names.GENERATION_CONFIG, _generation_config(spec, stop_token_ids))


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _copy(files: ModelFiles, patterns: Iterable[str], directory: Path) -> None:
    # The files that the run needs were downloaded by `inspect_model`, so the rest may be skipped while offline.
    for name in files.find(patterns, needed=False):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files.folder / name, directory / name)


def _generation_config(spec: ModelSpec, stop_token_ids: Collection[int]) -> dict[str, Any]:
    stated = source_of(spec.sources, [file_names.GENERATION_CONFIG]).read_json(file_names.GENERATION_CONFIG)
    stated = stated or GenerationConfig.from_model_config(spec.architecture).to_diff_dict()
    own = stated.get("eos_token_id")
    listed = own if isinstance(own, list) else [] if own is None else [own]
    if added := sorted({*spec.stop_token_ids, *stop_token_ids} - set(listed)):
        stated["eos_token_id"] = [*listed, *added]
        # With this key set, transformers may rebuild the file's values from config.json.
        stated.pop("_from_model_config", None)
    return stated
