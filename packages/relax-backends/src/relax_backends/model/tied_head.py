"""Whether Mistral 3's head is its embedding, which its config alone does not tell."""

from typing import Any

from safetensors import safe_open

from relax_backends.library_errors import as_input_error
from relax_backends.model.file_names import WEIGHTS_INDEX
from relax_backends.model.files import ModelFiles


def untie_stored_head(architecture: Any, files: ModelFiles) -> None:
    """The wrapper's config says tied by default, and transformers corrects that only once it has read the weights."""
    if architecture.model_type != "mistral3" or architecture.text_config.tie_word_embeddings:
        return
    if architecture.tie_word_embeddings and any(name.endswith("lm_head.weight") for name in _stored_names(files)):
        architecture.tie_word_embeddings = False


def _stored_names(files: ModelFiles) -> list[str]:
    with as_input_error(f"Cannot read the weights of {files.name}"):
        if files.weight_names() != ["model.safetensors"]:
            return list(files.read_json(WEIGHTS_INDEX).get("weight_map", ()))
        stored: Any = safe_open(files.fetch_weights()[0], "pt")
        return list(stored.keys())
