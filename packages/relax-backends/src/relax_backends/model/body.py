"""A model's own layers, run with our attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM

from relax_backends.model.spec import ModelSpec, blaming
from relax_core import InputError

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""A layer's index, queries, keys and values, each [heads, tokens, head size], to [tokens, heads, head size]."""


def _packed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    layer: Any = module.layer_idx
    return attend(layer, query[0], key[0], value[0])[None], None


AttentionInterface.register("relax_packed", _packed_attention)


class Body:
    """Everything up to the head."""

    def __init__(self, spec: ModelSpec, module: Any) -> None:
        self._module = module

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The fast path: [tokens] in any arrangement that `attend` understands, to [tokens, hidden]."""
        body = self._module.model
        hidden = body.embed_tokens(tokens)[None]
        rotation = body.rotary_emb(hidden, positions[None])
        for layer in body.layers:
            hidden = layer(hidden, position_embeddings=rotation, attend=attend)
        normed: Tensor = body.norm(hidden[0])
        return normed

    def weights_changed(self) -> None:
        """Drop whatever was computed from the earlier weights."""


def load_module(spec: ModelSpec, dtype: torch.dtype) -> Any:
    packed = spec.plain_path_reason is None
    with blaming(f"Cannot load the weights of {spec.name}"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            spec.name, dtype=dtype, attn_implementation="relax_packed" if packed else None, output_loading_info=True
        )
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{spec.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return module
