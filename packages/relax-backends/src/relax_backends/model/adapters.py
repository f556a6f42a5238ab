"""Low-rank adapters (Hu et al., 2021) on a language model's linear layers. peft is imported only where they exist."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from relax_backends.library_errors import blaming, writing
from relax_backends.model.spec import ModelSpec
from relax_core import InputError

_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"


def check_lora(spec: ModelSpec) -> None:
    """Raise now whatever adding `spec.lora` to the loaded model would."""
    if spec.lora:
        adapter_shapes(spec)


def adapter_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    skeleton = spec.skeleton
    with torch.device("meta"):
        _inject(spec, skeleton)
    return {name: tuple(weight.shape) for name, weight in skeleton.named_parameters() if is_adapter(name)}


def add_adapters(spec: ModelSpec, module: nn.Module, dtype: torch.dtype) -> None:
    """Freeze the model and give it adapters, which change nothing yet and are the same in every process."""
    _inject(spec, module)
    for name, weight in module.named_parameters():
        if name.endswith(_DOWN):
            # peft's distribution, but not from the global generator.
            generator, bound = torch.Generator().manual_seed(zlib.crc32(name.encode())), weight.shape[1] ** -0.5
            weight.data = torch.empty(weight.shape).uniform_(-bound, bound, generator=generator).to(dtype)
        elif name.endswith(_UP):
            weight.data = torch.zeros(weight.shape, dtype=dtype)


@contextmanager
def adapters_off(module: nn.Module) -> Iterator[None]:
    """Unlike peft's switch, this leaves `requires_grad` alone, which FSDP2 and the optimizer rely on."""
    from relax_backends.model.adapted_linear import AdaptedLinear

    layers = [layer for layer in module.modules() if isinstance(layer, AdaptedLinear)]
    for layer in layers:
        layer.is_on = False
    try:
        yield
    finally:
        for layer in layers:
            layer.is_on = True


def merged_matrices(
    spec: ModelSpec, module: nn.Module, adapters: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Each adapted matrix plus its adapter, under its name in the base model, formed when its turn comes.

    `module` may be with adapters or without. If its tensors are sharded, every rank must read the whole stream.
    """
    assert spec.lora is not None
    scale = spec.lora.adapter_alpha / spec.lora.lora_rank
    for name in (key.removesuffix(_DOWN) for key in adapters if key.endswith(_DOWN)):
        layer: Any = module.get_submodule(name)
        layer = getattr(layer, "base_layer", layer)
        weight, down, up = map(_whole, (layer.weight, adapters[name + _DOWN], adapters[name + _UP]))
        factors = (down.T, up.T) if isinstance(layer, Conv1D) else (up, down)
        yield f"{name}.weight", torch.addmm(weight, *factors, alpha=scale).to(spec.dtype)


def save_adapter(spec: ModelSpec, adapters: Mapping[str, Tensor], directory: Path) -> None:
    """Write a folder that `PeftModel.from_pretrained` loads."""
    config = _peft_config(spec, spec.skeleton)
    config.base_model_name_or_path, config.inference_mode = spec.name, True
    config.save_pretrained(str(directory))
    tensors = {f"base_model.model.{name.removesuffix('.default.weight')}.weight": adapters[name] for name in adapters}
    with writing(file := directory / "adapter_model.safetensors"):
        save_file(tensors, file, {"format": "pt"})


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def _whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).float()


def _inject(spec: ModelSpec, module: nn.Module) -> None:
    if find_spec("peft") is None:
        raise InputError("--lora-rank needs peft. Install the extra with `uv sync --extra lora`.")
    from peft import inject_adapter_in_model
    from peft.tuners.lora import Linear

    from relax_backends.model.adapted_linear import AdaptedLinear

    config = _peft_config(spec, module)
    with blaming(f"lora_target_modules: peft cannot adapt these layers of {spec.name}. Name others"):
        inject_adapter_in_model(config, module)
    for layer in module.modules():
        if type(layer) is Linear:
            layer.__class__ = AdaptedLinear
    module.eval()


def _peft_config(spec: ModelSpec, module: nn.Module) -> Any:
    import peft

    assert spec.lora is not None
    targets = _targets(spec, module)
    ends = {name.rpartition(".")[2] for name in targets}
    # Short names, unless they would also match in an encoder, or peft would take them to mean fused experts.
    reached = {name for name, _ in module.named_modules() if name.rpartition(".")[2] in ends}
    is_short = reached == targets.keys() and not _has_fused_experts(module)
    alpha: Any = spec.lora.adapter_alpha
    return peft.LoraConfig(
        r=spec.lora.lora_rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        target_modules=sorted(ends if is_short else targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in targets.values()),
        task_type=None if spec.media_family else "CAUSAL_LM",
    )


def _targets(spec: ModelSpec, module: Any) -> dict[str, nn.Module]:
    assert spec.lora is not None
    language_model = module if spec.text_config is spec.architecture else module.get_decoder()
    allowed = set(language_model.modules()) - {module.get_output_embeddings()}
    linear: dict[str, nn.Module] = {
        name: layer
        for name, layer in module.named_modules()
        if layer in allowed and isinstance(layer, nn.Linear | Conv1D)
    }
    chosen = {} if spec.lora.lora_target_modules else linear
    for target in spec.lora.lora_target_modules:
        if not (matches := {name: layer for name, layer in linear.items() if f".{name}".endswith(f".{target}")}):
            ends = sorted({name.rpartition(".")[2] for name in linear})
            nearest = get_close_matches(target, linear if "." in target else ends, 1)
            raise InputError(
                f"lora_target_modules: '{target}' matches no linear layer in the language model of {spec.name}. "
                + (f"Did you mean {nearest[0]}? " if nearest else "")
                + f"It has {', '.join(ends)}. Embeddings, the head, encoders and fused experts take no adapters."
            )
        chosen |= matches
    return chosen


def _has_fused_experts(module: nn.Module) -> bool:
    return any(weight.ndim == 3 and ".experts." in name for name, weight in module.named_parameters())
