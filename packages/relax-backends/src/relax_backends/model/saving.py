"""A loaded model as a folder that transformers, servers and --hf-checkpoint read."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from relax_backends.model.spec import ModelSpec


def save_model(spec: ModelSpec, module: Any, directory: Path) -> None:
    module.save_pretrained(directory)
    (spec.processor or spec.tokenizer).save_pretrained(directory)
    if spec.architecture.model_type != "qwen3_omni_moe_thinker":
        return
    whole = AutoConfig.from_pretrained(spec.name)
    if whole.model_type == "qwen3_omni_moe":
        # The thinker's weights keep their published names, so with this config they are a whole model with no voice.
        whole.update({"thinker_config": module.config, "enable_audio_output": False, "dtype": module.dtype})
        whole.save_pretrained(directory)
