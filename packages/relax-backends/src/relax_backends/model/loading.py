"""Loads a model's weights with transformers."""

from typing import Any

import torch

from relax_backends.library_errors import as_input_error
from relax_backends.model.adapters import merge_given_adapter
from relax_backends.model.spec import ModelSpec
from relax_backends.model.stored_weights import stored_weights
from relax_core import InputError


def load_module(spec: ModelSpec, dtype: torch.dtype) -> Any:
    """Load the model without LoRA layers. A given adapter that is not trained further is merged into the weights."""
    spec.files.fetch_weights()
    weights = stored_weights(spec) if spec.quantisation else None
    options: dict[str, Any] = {"dtype": dtype, "output_loading_info": True}
    with as_input_error(f"Cannot load the weights of {spec.name}"):
        if weights is None:
            loaded = spec.model_class.from_pretrained(spec.files.folder, config=spec.architecture, **options)
        else:
            # The auto classes need a folder, and transformers takes either a folder or the weights.
            skeleton = spec.skeleton
            loaded = type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=weights, **options)
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{spec.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    if spec.adapter and not spec.continues_adapter:
        merge_given_adapter(spec, module)
    return module
