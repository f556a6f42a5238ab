"""A model's forward pass as a function from a cache to the logits and the next cache, however the model keeps it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from transformers import DynamicCache

Call = Callable[..., tuple[Tensor, Any]]
"""Takes the cache, which is None at first, and the model's other arguments by name."""


def call_of(module: Any) -> Call:
    calls: dict[str, Call] = {"rwkv": _rwkv, "recurrent_gemma": _recurrent_gemma}
    return partial(calls.get(module.config.model_type, _usual), module)


def _usual(module: Any, cache: Any, **inputs: Any) -> tuple[Tensor, Any]:
    output = module(**inputs, **({} if cache is None else {"cache": cache}))
    return output.logits, output.get("cache")


def _rwkv(module: Any, cache: Any, attention_mask: Tensor | None = None, **inputs: Any) -> tuple[Tensor, Any]:
    """It ignores masks, and warns of them."""
    output = module(**inputs, state=cache and [*map(_WithTokenAxis, cache[:2]), *cache[2:]])
    return output.logits, cache or output.state


@dataclass(frozen=True)
class _WithTokenAxis:
    """RWKV adds a previous token's state, [rows, hidden], to [rows, 1, hidden], which would mix the rows."""

    state: Tensor

    def __getitem__(self, index: Any) -> Tensor:
        return self.state[index][:, None]

    def __setitem__(self, index: Any, value: Tensor) -> None:
        self.state[index] = value


def _recurrent_gemma(module: Any, cache: Any, **inputs: Any) -> tuple[Tensor, Any]:
    """It returns no cache, and keeps its recurrent states in its layers."""
    places = [
        (layer, name)
        for layer in module.modules()
        for name in ("conv1d_state", "recurrent_states")
        if name in vars(layer)
    ]
    attention, states = cache or (DynamicCache(config=module.config), [None] * len(places))
    for (layer, name), state in zip(places, states, strict=True):
        setattr(layer, name, state)
    try:
        logits = module(**inputs, cache=attention if inputs["use_cache"] else None).logits
        return logits, (attention, [getattr(layer, name) for layer, name in places])
    finally:
        for layer, name in places:
            setattr(layer, name, None)
