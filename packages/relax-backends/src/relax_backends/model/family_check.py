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


@torch.no_grad()
def require_same_outputs(spec: ModelSpec, module: Any) -> None:
    """`module` is as it was loaded, on the host. The engine and the trainer would agree on a wrong declaration."""
    tokens = np.random.default_rng(0).integers(spec.text_config.vocab_size, size=(2, _SHARED + _OWN))
    tokens[1, :_SHARED] = tokens[0, :_SHARED]
    ids = torch.from_numpy(tokens)
    expected = module(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

    # The copy shares the weights.
    copy = deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})
    spec, kernels, tree = replace(spec, device=ids.device, dtype=module.dtype), Kernels(), PrefixTree(list(tokens))
    use_parts(copy.get_submodule(spec.language_model), spec.family, kernels, has_adapters=False)
    backbone = Backbone(spec, copy, kernels)
    hidden = backbone.hidden_states(tree.tokens, tree.positions, TreePass(spec, kernels, tree, ROOT))
    actual = backbone.logits(hidden)[np.stack(tree.paths)]

    gap = float((actual.float().log_softmax(-1) - expected.float().log_softmax(-1)).abs().mean())
    if not gap <= (tolerance := 1e-3 if spec.dtype is torch.float32 else 0.1):
        raise InputError(
            f"The family that was declared for {spec.family.model_type} does not compute what {spec.name} does: their "
            f"log-probs differ by {gap:.2g}, and {tolerance:g} is allowed. Compare each part with its module's "
            "forward, or remove the declaration to take the plain path."
        )
