"""Which parts of a model get adapters. A target is a linear layer, or one matrix of a layer's fused experts."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import Conv1D

from relax_backends.model.adapter_files import given_adapter
from relax_backends.model.expert_adapters import MATRICES, is_fused_experts
from relax_backends.model.spec import ModelSpec
from relax_core import InputError, suggest

_ALL_LINEAR = "all-linear"


def adaptable(spec: ModelSpec, module: Any) -> dict[str, nn.Module]:
    """Every possible target's module. A linear layer goes by its own name, and experts by their parameter's."""
    language_model = module if spec.text_config is spec.architecture else module.get_decoder()
    allowed = set(language_model.modules()) - {module.get_output_embeddings(), *_linear_routers(language_model)}
    found: dict[str, nn.Module] = {}
    for name, layer in module.named_modules():
        if layer in allowed and isinstance(layer, nn.Linear | Conv1D):
            found[name] = layer
        elif layer in allowed and is_fused_experts(layer):
            found |= {f"{name}.{matrix}": layer for matrix in MATRICES}
    return found


def chosen_targets(spec: ModelSpec, module: Any) -> dict[str, nn.Module]:
    """The part of `adaptable` that the settings name, or that the given adapter covers."""
    assert spec.lora is not None
    layers = adaptable(spec, module)
    chosen: dict[str, nn.Module] = {}
    for target in spec.lora.lora_target_modules or [_ALL_LINEAR]:
        if not (matches := {name: layer for name, layer in layers.items() if _matches(target, name, layer)}):
            raise InputError(_no_match(spec, target, layers))
        chosen |= matches
    if not spec.continues_adapter:
        return chosen
    given = given_adapter(spec, layers).keys()
    if spec.lora.lora_target_modules and (differing := given ^ chosen.keys()):
        name = min(differing)
        raise InputError(
            f"lora_target_modules: the given adapter {'adapts' if name in given else 'does not adapt'} {name}. "
            "Leave it unset to train the adapter's own layers."
        )
    return {name: layer for name, layer in layers.items() if name in given}


def _matches(target: str, name: str, layer: nn.Module) -> bool:
    if not is_fused_experts(layer):
        return target == _ALL_LINEAR or f".{name}".endswith(f".{target}")
    # Experts' adapters are many times as large as the rest, so a bare down_proj means only the linear layers.
    return target not in MATRICES and any(f".{each}".endswith(f".{target}") for each in (name, _parent(name)))


def _no_match(spec: ModelSpec, target: str, layers: Mapping[str, nn.Module]) -> str:
    experts = {_parent(name).rpartition(".")[2] for name, layer in layers.items() if is_fused_experts(layer)}
    ends = sorted({name.rpartition(".")[2] for name, layer in layers.items() if not is_fused_experts(layer)})
    hint = suggest(target, layers if "." in target else [*ends, *experts, _ALL_LINEAR])
    return (
        f"lora_target_modules: '{target}' matches no linear layer in the language model of {spec.name}. "
        + (f"{hint} " if hint.endswith("?") else "")
        + f"It has {', '.join(ends)}. "
        + "".join(
            f"Its fused experts are {name}, or {name}.{MATRICES[0]} and {name}.{MATRICES[1]}. " for name in experts
        )
        + "Embeddings, the head, convolutions and encoders take no adapters."
    )


def _linear_routers(model: nn.Module) -> list[nn.Module]:
    """Routers that subclass nn.Linear, as in Llama 4 and PhiMoE. They return a choice, which no adapter can add to."""
    beside_experts = [layer for block in model.modules() if hasattr(block, "experts") for layer in block.children()]
    return [layer for layer in beside_experts if isinstance(layer, nn.Linear) and type(layer) is not nn.Linear]


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
