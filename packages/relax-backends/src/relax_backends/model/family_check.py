"""Checks a family that was declared outside this package against the model's own forward pass."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from relax_backends.kernels.reference import Kernels
from relax_backends.model.backbone import Backbone
from relax_backends.model.layout import use_parts
from relax_backends.model.prefix_tree import PrefixTree
from relax_backends.model.spec import ModelSpec
from relax_backends.model.tree_pass import ROOT, TreePass
from relax_core import InputError

_SHARED, _OWN = 6, 6
_ADVICE = (
    "Compare each part and its options, such as an Attention's norm_span, with its module's forward. "
    "If no part fits, remove the declaration to take the plain path."
)


@torch.no_grad()
def require_same_outputs(spec: ModelSpec, module: Any) -> None:
    """`module` is as it was loaded, on the host. The engine and the trainer would agree on a wrong declaration."""
    tokens = np.random.default_rng(0).integers(spec.text_config.vocab_size, size=(2, _SHARED + _OWN))
    tokens[1, :_SHARED] = tokens[0, :_SHARED]
    ids = torch.from_numpy(tokens)
    expected, tolerance = _log_probs(module, ids), 1e-3 if module.dtype is torch.float32 else 0.1
    declared = f"The family that was declared for {spec.family.model_type}"

    # The copy shares the weights.
    copy = deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})
    config = copy.config.get_text_config()
    if getattr(config, "sliding_window", None) and not any(shape.window for shape in spec.layout.cached):
        # The sequences are shorter than a real window, so a narrow one shows whether the model applies it.
        config.sliding_window = 2
        if (_log_probs(copy, ids) - expected).abs().mean() > tolerance:
            raise InputError(
                f"{declared} ignores the sliding_window of {spec.name}. Subclass its attention part, with a "
                "window(config) that returns it."
            )

    spec, kernels, tree = replace(spec, device=ids.device, dtype=module.dtype), Kernels(), PrefixTree(list(tokens))
    use_parts(copy.get_submodule(spec.language_model), spec.family, kernels, has_adapters=False)
    backbone = Backbone(spec, copy, kernels)
    try:
        hidden = backbone.hidden_states(tree.tokens, tree.positions, TreePass(spec, kernels, tree, ROOT))
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{declared} cannot run {spec.name}: {str(error).rstrip('.')}. {_ADVICE}") from error
    actual = backbone.logits(hidden)[np.stack(tree.paths)].float().log_softmax(-1)
    if not (gap := float((actual - expected).abs().mean())) <= tolerance:
        raise InputError(
            f"{declared} does not compute what {spec.name} does: their log-probs differ by {gap:.2g}, and "
            f"{tolerance:g} is allowed. {_ADVICE} The same goes for a model that scales its embeddings or logits "
            "outside its modules."
        )


def _log_probs(module: Any, ids: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = module(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return logits.float().log_softmax(-1)
