"""Applies the settings of a Mistral model's config that SGLang ignores."""

from importlib import import_module
from typing import Any

from torch import Tensor, nn


def install() -> None:
    _apply_sliding_window()
    _apply_vision_activation()


def _apply_sliding_window() -> None:
    """SGLang runs Mistral as Llama, which has no sliding window."""
    mistral: Any = import_module("sglang.srt.models.mistral")
    causal, original = mistral.MistralForCausalLM, mistral.MistralForCausalLM.__init__

    def reach(model: Any) -> int | None:
        # SGLang counts the keys before a query, and transformers the query's own too.
        window = getattr(model.config.get_text_config(), "sliding_window", None)
        return None if window is None else int(window) - 1

    def with_window(self: Any, *args: Any, **options: Any) -> None:
        original(self, *args, **options)
        for layer in self.model.layers if reach(self) is not None else ():
            layer.self_attn.attn.sliding_window_size = reach(self)

    causal.__init__ = with_window
    for model in (causal, mistral.Mistral3ForConditionalGeneration):
        model.get_attention_sliding_window_size = reach


def _apply_vision_activation() -> None:
    """SGLang's Pixtral always gates with SiLU, while transformers' default is GELU."""
    mlp: Any = import_module("sglang.srt.models.pixtral").PixtralHFMLP
    original = mlp.__init__

    def with_activation(self: Any, config: Any, *args: Any, **options: Any) -> None:
        original(self, config, *args, **options)
        if config.hidden_act != "silu":
            self.act_fn = _Gate(config.hidden_act)

    mlp.__init__ = with_activation


class _Gate(nn.Module):
    def __init__(self, activation: str) -> None:
        super().__init__()
        self.activation: nn.Module = import_module("transformers.activations").ACT2FN[activation]

    def forward(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        gated: Tensor = self.activation(gate) * up
        return gated
