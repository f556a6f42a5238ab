"""Loads a model's weights with transformers."""

from typing import Any

import torch

from relax_backends.library_errors import as_input_error
from relax_backends.model.adapters import merge_given_adapter
from relax_backends.model.spec import ModelSpec
from relax_core import InputError


def load_module(spec: ModelSpec, dtype: torch.dtype) -> Any:
    """Load the model without LoRA layers. A given adapter that is not trained further is merged into the weights."""
    spec.files.fetch_weights()
    with as_input_error(f"Cannot load the weights of {spec.name}"):
        loaded: Any = spec.model_class.from_pretrained(
            spec.files.folder,
            config=spec.architecture,
            dtype=dtype,
            output_loading_info=True,
        )
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{spec.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    if spec.adapter and not spec.continues_adapter:
        merge_given_adapter(spec, module)
    return module
