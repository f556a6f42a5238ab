"""LoRA (Hu et al., 2021) on a language model's linear layers. peft is imported only when adapters are used."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Conv1D

from relax_backends.library_errors import as_input_error, writing
from relax_backends.model.adapter_files import PREFIX, given_adapter, names_within, published_skeleton
from relax_backends.model.spec import ModelSpec
from relax_core import InputError, suggest

_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"


def check_lora(spec: ModelSpec) -> None:
    """Check `spec.lora` and any given adapter against the model, without loading its weights."""
    if spec.adapter and not spec.continues_adapter:
        given_adapter(spec, _adaptable(spec, spec.skeleton))
    if spec.lora:
        adapter_shapes(spec)


def adapter_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    skeleton = spec.skeleton
    with torch.device("meta"):
        _inject(spec, skeleton)
    return {name: tuple(weight.shape) for name, weight in skeleton.named_parameters() if is_adapter(name)}


def add_adapters(spec: ModelSpec, module: nn.Module, dtype: torch.dtype) -> None:
    """Freeze the model and add adapters, initialised alike in every process: as the given one, or with B = 0."""
    given = given_adapter(spec, _adaptable(spec, module)) if spec.continues_adapter else {}
    _inject(spec, module)
    for name, weight in module.named_parameters():
        if name.endswith(_DOWN):
            # This is peft's distribution, seeded by the layer's name rather than by the global generator.
            generator, bound = torch.Generator().manual_seed(zlib.crc32(name.encode())), weight.shape[1] ** -0.5
            weight.data = torch.empty(weight.shape).uniform_(-bound, bound, generator=generator).to(dtype)
        elif name.endswith(_UP):
            weight.data = torch.zeros(weight.shape, dtype=dtype)
    for name, (down, up) in given.items():
        module.get_parameter(name + _DOWN).data = down.to(dtype, copy=True)
        module.get_parameter(name + _UP).data = up.to(dtype, copy=True)
        layer: Any = module.get_submodule(name)
        layer.save_initial(down.to(spec.dtype, copy=True), up.to(spec.dtype, copy=True))


@torch.no_grad()
def merge_given_adapter(spec: ModelSpec, module: nn.Module) -> None:
    assert spec.adapter is not None
    layers: dict[str, Any] = _adaptable(spec, module)
    for name, (down, up) in given_adapter(spec, layers).items():
        layers[name].weight.copy_(_merged(layers[name], down, up, spec.adapter.scale))


@contextmanager
def initial_adapters(module: nn.Module) -> Iterator[None]:
    """Within this context, the model computes what it did before training.

    Unlike peft's `disable_adapter`, this leaves `requires_grad` alone, which FSDP2 and the optimizer rely on.
    """
    from relax_backends.model.adapted_linear import AdaptedLinear

    layers = [layer for layer in module.modules() if isinstance(layer, AdaptedLinear)]
    for layer in layers:
        layer.use_initial = True
    try:
        yield
    finally:
        for layer in layers:
            layer.use_initial = False


def merged_matrices(
    spec: ModelSpec, module: nn.Module, adapters: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Lazily yield each adapted matrix with its adapter merged in, under its name in the base model.

    `module` may be with adapters or without. If its tensors are sharded, every rank must read the whole stream.
    """
    assert spec.lora is not None
    scale = spec.lora.adapter_alpha / spec.lora.lora_rank
    for name in (key.removesuffix(_DOWN) for key in adapters if key.endswith(_DOWN)):
        layer: Any = module.get_submodule(name)
        layer = getattr(layer, "base_layer", layer)
        yield f"{name}.weight", _merged(layer, adapters[name + _DOWN], adapters[name + _UP], scale).to(spec.dtype)


def save_adapter(spec: ModelSpec, adapters: Mapping[str, Tensor], directory: Path) -> None:
    """Write a folder that `PeftModel.from_pretrained` loads onto the class that the model's config names."""
    model = spec.skeleton
    targets = _targets(spec, model)
    namings = [{name: name for name in targets}]
    config = _peft_config(spec, model, targets)
    if wrapper := published_skeleton(spec):
        # Qwen3-Omni's thinker is also used alone, so its adapter holds both names of each layer.
        namings = [*(namings if hasattr(wrapper, "thinker") else ()), names_within(wrapper, targets)]
        # With full names, peft refuses the wrong class. With short ones, it would silently load no adapter.
        config.target_modules = set(namings[0].values())
    config.base_model_name_or_path, config.revision, config.inference_mode = spec.name, spec.files.commit, True
    if wrapper or spec.model_class is not AutoModelForCausalLM:
        # For the CAUSAL_LM task, peft would load a different class, which does not have these layer names.
        loaded = type(wrapper or model)
        config.task_type = None
        config.auto_mapping = {"base_model_class": loaded.__name__, "parent_library": loaded.__module__}
    if spec.adapter and spec.adapter.use_rslora:
        config.use_rslora, config.lora_alpha = True, _int_if_whole(spec.adapter.alpha)
    config.save_pretrained(str(directory))
    tensors = {
        f"{PREFIX}{theirs}{end.replace('.default', '')}": adapters[ours + end].clone()
        for naming in namings
        for ours, theirs in naming.items()
        for end in (_DOWN, _UP)
    }
    with writing(file := directory / "adapter_model.safetensors"):
        save_file(tensors, file, {"format": "pt"})


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def _merged(layer: Any, down: Tensor, up: Tensor, scale: float) -> Tensor:
    weight, down, up = map(_full_tensor, (layer.weight, down, up))
    return torch.addmm(weight, *((down.T, up.T) if isinstance(layer, Conv1D) else (up, down)), alpha=scale)


def _int_if_whole(number: float) -> Any:
    return int(number) if number.is_integer() else number


def _full_tensor(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).float()


def _inject(spec: ModelSpec, module: nn.Module) -> None:
    if find_spec("peft") is None:
        raise InputError("--lora-rank needs peft. Install the extra: pip install 'relax-backends[lora]'")
    from peft import inject_adapter_in_model
    from peft.tuners.lora import Linear

    from relax_backends.model.adapted_linear import AdaptedLinear

    config = _peft_config(spec, module, _targets(spec, module))
    with as_input_error(f"lora_target_modules: peft cannot adapt these layers of {spec.name}. Name others"):
        inject_adapter_in_model(config, module)
    for layer in module.modules():
        if type(layer) is Linear:
            layer.__class__ = AdaptedLinear
    module.eval()


def _peft_config(spec: ModelSpec, module: nn.Module, targets: Mapping[str, nn.Module]) -> Any:
    import peft

    assert spec.lora is not None
    ends = {name.rpartition(".")[2] for name in targets}
    # Use short names, unless they would also match in an encoder, or peft would take them to mean fused experts.
    reached = {name for name, _ in module.named_modules() if name.rpartition(".")[2] in ends}
    is_short = reached == targets.keys() and not _has_fused_experts(module)
    return peft.LoraConfig(
        r=spec.lora.lora_rank,
        lora_alpha=_int_if_whole(spec.lora.adapter_alpha),
        target_modules=sorted(ends if is_short else targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in targets.values()),
        task_type=None if spec.media_family else "CAUSAL_LM",
    )


def _adaptable(spec: ModelSpec, module: Any) -> dict[str, nn.Module]:
    language_model = module if spec.text_config is spec.architecture else module.get_decoder()
    allowed = set(language_model.modules()) - {module.get_output_embeddings()}
    return {
        name: layer
        for name, layer in module.named_modules()
        if layer in allowed and isinstance(layer, nn.Linear | Conv1D)
    }


def _targets(spec: ModelSpec, module: Any) -> dict[str, nn.Module]:
    assert spec.lora is not None
    linear = _adaptable(spec, module)
    chosen = {} if spec.lora.lora_target_modules else linear
    for target in spec.lora.lora_target_modules:
        if not (matches := {name: layer for name, layer in linear.items() if f".{name}".endswith(f".{target}")}):
            ends = sorted({name.rpartition(".")[2] for name in linear})
            hint = suggest(target, linear if "." in target else ends)
            raise InputError(
                f"lora_target_modules: '{target}' matches no linear layer in the language model of {spec.name}. "
                + (f"{hint} " if hint.endswith("?") else "")
                + f"It has {', '.join(ends)}. Embeddings, the head, encoders and fused experts take no adapters."
            )
        chosen |= matches
    if not spec.continues_adapter:
        return chosen
    given = given_adapter(spec, linear).keys()
    if spec.lora.lora_target_modules and (differing := given ^ chosen.keys()):
        name = min(differing)
        raise InputError(
            f"lora_target_modules: the given adapter {'adapts' if name in given else 'does not adapt'} {name}. "
            "Leave it unset to train the adapter's own layers."
        )
    return {name: layer for name, layer in linear.items() if name in given}


def _has_fused_experts(module: nn.Module) -> bool:
    return any(weight.ndim == 3 and ".experts." in name for name, weight in module.named_parameters())
