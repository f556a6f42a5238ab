"""Whether a running server has the run's model, asked before any of its weights is overwritten."""

import json
from pathlib import Path
from typing import Any

from relax_backends.model.spec import ModelSpec
from relax_backends.sglang.api import call_blocking

_SHAPE = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "num_experts", "num_local_experts", "moe_intermediate_size"),
)
_RESERVED_TOKENS = 6
"""SGLang takes this many tokens fewer than its context length."""


def misfit(url: str, info: dict[str, Any], spec: ModelSpec, longest: int | None, timeout: float) -> str | None:
    """Why the server does not suit the run, or None. `info` is its `/server_info`.

    SGLang tells a model's type and folder, but not its sizes. Where that folder cannot be read from here, a server of
    another size fails its first update, or the probe that follows it.
    """
    served, ours = call_blocking(url, "/model_info", timeout=timeout), _config_in(spec.files.folder)
    theirs = _config_in(served["model_path"])
    kind = theirs.get("model_type", served["model_type"])
    if kind not in (ours.get("model_type"), spec.architecture.model_type, spec.text_config.model_type):
        return f"has another model: a {kind}, where the run trains a {spec.architecture.model_type}"
    ours, theirs = (config.get("text_config", config) for config in (ours, theirs))
    for key in _SHAPE:
        if key in ours and theirs.get(key, ours[key]) != ours[key]:
            return f"has another model: its {key} is {theirs[key]}, and the run's {ours[key]}"
    if longest and (capacity := info["max_req_input_len"]) < min(longest, spec.context_length - _RESERVED_TOKENS):
        return f"holds {capacity} tokens of a sample, and the run needs {longest}. Give it a longer context or cache"
    return None


def _config_in(folder: Path | str) -> dict[str, Any]:
    """A relative path is one of the server's own working directory, or a name on the Hub."""
    file = Path(folder, "config.json")
    try:
        config = json.loads(file.read_bytes()) if isinstance(folder, Path) or file.is_absolute() else {}
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}
