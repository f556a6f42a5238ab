"""Which files of a folder belong to a model, so that an export replaces those and no others."""

from contextlib import suppress
from pathlib import Path

from relax_backends.model import files as model_files
from relax_core import InputError

_COMMON_NAMES = ("config.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json")
_SHARD = "-[0-9]*-of-[0-9]*"
# Whatever transformers, peft or a server would read as part of the model.
_MODEL_FILES = (
    *(model_files.CONFIG, model_files.GENERATION_CONFIG, model_files.ADAPTER_CONFIG),
    *model_files.WEIGHT_ENTRIES,
    *model_files.ADAPTER_WEIGHTS,
    *model_files.TOKENIZER_FILES,
    *model_files.VOCABULARY_FILES,
    *model_files.TEMPLATE_FILES,
    *model_files.PROCESSOR_FILES,
    *(f"model{_SHARD}.safetensors", f"model.safetensors{_SHARD}.safetensors", f"pytorch_model{_SHARD}.bin"),
    *("consolidated.safetensors*", f"consolidated{_SHARD}.safetensors", "audio_tokenizer_config.json"),
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json"),
)


def model_files_in(folder: Path) -> set[Path]:
    found = {file for pattern in _MODEL_FILES for file in folder.glob(pattern)}
    if any(file.name.startswith("consolidated") for file in found):
        found.add(folder / "params.json")  # Mistral's own format has its config under this common name.
    with suppress(InputError):  # An index may give its shards any names.
        shards = model_files.ModelFiles(str(folder), folder).weight_names()
        found |= {file for file in folder.glob("*.safetensors") if file.name in shards}
    return {file for file in found if file.is_file() or file.is_symlink()}


def holds_a_model(found: set[Path]) -> bool:
    """Other programs, too, have a config.json or a vocab.txt."""
    return any(
        file.name not in _COMMON_NAMES or (file.is_file() and b'"model_type"' in file.read_bytes()) for file in found
    )
