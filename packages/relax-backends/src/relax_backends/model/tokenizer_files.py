"""Saves the files that go with exported weights: tokenizer, processor, chat template and generation config."""

import json
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from relax_backends.model.files import (
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    ModelFiles,
    source_of,
    tokenizer_source,
)
from relax_backends.model.spec import ModelSpec

# These may hold a chat template too. Some tools read only these, and some read them first.
_CONFIGS_WITH_TEMPLATE = ("tokenizer_config.json", "chat_template.json", "processor_config.json")


def save_tokenizer_files(spec: ModelSpec, directory: Path, stop_token_ids: Collection[int] = ()) -> None:
    """Copy the original files, so that the same tools can read the export, and set the template and stop tokens."""
    template = spec.tokenizer.chat_template
    has_several = isinstance(template, dict)
    templates = [name for name in TEMPLATE_FILES if has_several or "/" not in name]
    _copy(tokenizer_source(spec.sources), [*TOKENIZER_FILES, *VOCABULARY_FILES, *templates], directory)
    _copy(source_of(spec.sources, PROCESSOR_FILES), PROCESSOR_FILES, directory)
    if template and not has_several:
        (directory / "chat_template.jinja").write_text(template, encoding="utf-8")
        for file in filter(Path.is_file, (directory / name for name in _CONFIGS_WITH_TEMPLATE)):
            if (stated := json.loads(file.read_bytes())).get("chat_template", template) != template:
                write_json(file, stated | {"chat_template": template})
    write_json(directory / GENERATION_CONFIG, _generation_config(spec, stop_token_ids))


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _copy(files: ModelFiles, patterns: Iterable[str], directory: Path) -> None:
    # The files that the run needs were downloaded by `inspect_model`, so the rest may be skipped while offline.
    for name in files.find(patterns, needed=False):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files.folder / name, directory / name)


def _generation_config(spec: ModelSpec, stop_token_ids: Collection[int]) -> dict[str, Any]:
    stated = source_of(spec.sources, [GENERATION_CONFIG]).read_json(GENERATION_CONFIG)
    stated = stated or GenerationConfig.from_model_config(spec.architecture).to_diff_dict()
    own = stated.get("eos_token_id")
    listed = own if isinstance(own, list) else [] if own is None else [own]
    if added := sorted({*spec.stop_token_ids, *stop_token_ids} - set(listed)):
        stated["eos_token_id"] = [*listed, *added]
        # With this key set, transformers may rebuild the file's values from config.json.
        stated.pop("_from_model_config", None)
    return stated
