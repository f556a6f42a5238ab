"""LoRA (Hu et al., 2021) on a language model's linear layers and experts. peft is imported only when it is used."""

import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Conv1D

from relax_backends.library_errors import as_input_error, writing
from relax_backends.model.adapter_files import given_adapter, names_within, peft_tensors, published_skeleton
from relax_backends.model.adapter_targets import adaptable, chosen_targets
from relax_backends.model.expert_adapters import MATRICES, ExpertAdapter, add_expert_adapter, is_fused_experts
from relax_backends.model.spec import ModelSpec
from relax_core import InputError

_LINEAR_KEY = re.compile(r"(.+)\.lora_[AB]\.default\.weight")
_EXPERT_KEY = re.compile(rf"(.+)\.lora_({'|'.join(MATRICES)})\.(?:down|up)")


def check_lora(spec: ModelSpec) -> None:
    """Check `spec.lora` and any given adapter against the model, without loading its weights."""
    if spec.adapter and not spec.continues_adapter:
        given_adapter(spec, adaptable(spec, spec.skeleton))
    if spec.lora:
        adapter_shapes(spec)


def adapter_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    skeleton = spec.skeleton
    with torch.device("meta"):
        _inject(spec, skeleton)
    return {name: tuple(weight.shape) for name, weight in skeleton.named_parameters() if is_adapter(name)}


def add_adapters(spec: ModelSpec, module: nn.Module, dtype: torch.dtype) -> None:
    """Freeze the model and add adapters, initialised alike in every process: as the given one, or with B = 0."""
    given = given_adapter(spec, adaptable(spec, module)) if spec.continues_adapter else {}
    for name, layer in _inject(spec, module).items():
        keys = _keys(name, layer)
        if name in given:
            matrices = [matrix.to(dtype, copy=True) for matrix in given[name]]
            holder: Any = module.get_submodule(_parent(keys[0]) if is_fused_experts(layer) else name)
            holder.save_initial(*(matrix.to(spec.dtype, copy=True) for matrix in given[name]))
        else:
            matrices = [initial_matrix(key, module.get_parameter(key).shape).to(dtype) for key in keys]
        # They are replaced, not filled, because peft puts them on the meta device if the model is there.
        for key, matrix in zip(keys, matrices, strict=True):
            setattr(module.get_submodule(_parent(key)), key.rpartition(".")[2], nn.Parameter(matrix))


def initial_matrix(key: str, shape: Sequence[int]) -> Tensor:
    """Zeros for an up matrix. A down matrix has peft's distribution, seeded by its name."""
    if key.endswith((".lora_B.default.weight", ".up")):
        return torch.zeros(shape)
    generator, bound = torch.Generator().manual_seed(zlib.crc32(key.encode())), shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def adapter_keys(weight: str) -> tuple[str, str]:
    """The names that the down and up matrices of a weight's adapter have, if it has one."""
    owner, _, last = weight.rpartition(".")
    if last in MATRICES:
        return f"{owner}.lora_{last}.down", f"{owner}.lora_{last}.up"
    return f"{owner}.lora_A.default.weight", f"{owner}.lora_B.default.weight"


def is_adapted(weight: str, adapters: Collection[str]) -> bool:
    """Whether a parameter of the base model has its matrices among these."""
    return not weight.endswith(".bias") and adapter_keys(weight)[0] in adapters


def given_adapter_merger(spec: ModelSpec, module: nn.Module) -> Callable[[str, slice, Tensor], Tensor]:
    """`merge_given_adapter` for some rows of one weight, by its name. `module` need have no weights."""
    assert spec.adapter is not None
    layers, scale = adaptable(spec, module), spec.adapter.scale
    given = given_adapter(spec, layers)

    def merge(name: str, rows: slice, weight: Tensor) -> Tensor:
        if (target := name.removesuffix(".weight")) not in given:
            return weight
        down, up = given[target]
        if weight.ndim == 3:
            down, up = down[rows], up[rows]
        elif isinstance(layers[target], Conv1D):
            down = down[:, rows]
        else:
            up = up[rows]
        return _merged(layers[target], weight, down, up, scale, weight.dtype)

    return merge


@torch.no_grad()
def merge_given_adapter(spec: ModelSpec, module: nn.Module) -> None:
    merge = given_adapter_merger(spec, module)
    for name, weight in module.named_parameters():
        if (merged := merge(name, slice(None), weight)) is not weight:
            weight.copy_(merged)


@contextmanager
def initial_adapters(module: nn.Module) -> Iterator[None]:
    """Within this context, the model computes what it did before training.

    Unlike peft's `disable_adapter`, this leaves `requires_grad` alone, which FSDP2 and the optimizer rely on.
    """
    from relax_backends.model.adapted_linear import AdaptedLinear

    layers = [layer for layer in module.modules() if isinstance(layer, AdaptedLinear | ExpertAdapter)]
    for layer in layers:
        layer.use_initial = True
    try:
        yield
    finally:
        for layer in layers:
            layer.use_initial = False


def merged_matrices(
    spec: ModelSpec, module: nn.Module, adapters: Mapping[str, Tensor], read: Callable[[str], Tensor] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Lazily yield each adapted matrix with its adapter merged in, under its name in the base model.

    `module` may be with adapters or without. If its tensors are sharded, every rank must read the whole stream.
    If it has no weights, `read` gives them by name.
    """
    assert spec.lora is not None
    scale = spec.lora.adapter_alpha / spec.lora.lora_rank
    for name in dict.fromkeys(filter(None, map(_target_of, adapters))):
        has_experts = is_fused_experts(parent := module.get_submodule(_parent(name)))
        layer: Any = parent if has_experts else module.get_submodule(name)
        layer = getattr(layer, "base_layer", layer)
        whole_name = name if has_experts else f"{name}.weight"
        weight = read(whole_name) if read else module.get_parameter(name) if has_experts else layer.weight
        down, up = (adapters[key] for key in _keys(name, layer))
        yield whole_name, _merged(layer, weight, down, up, scale, spec.dtype)


def save_adapter(spec: ModelSpec, adapters: Mapping[str, Tensor], directory: Path) -> None:
    """Write a folder that `PeftModel.from_pretrained` loads onto the class that the model's config names."""
    model = spec.skeleton
    targets = chosen_targets(spec, model)
    namings = [{name: name for name in targets}]
    config = _peft_config(spec, model, targets)
    if wrapper := published_skeleton(spec):
        # Qwen3-Omni's thinker is also used alone, so its adapter holds both names of each layer.
        namings = [*(namings if hasattr(wrapper, "thinker") else ()), names_within(wrapper, targets)]
        # With full names, peft refuses the wrong class. With short ones, it would silently load no adapter.
        config.target_modules = {namings[0][name] for name in _linear(targets)}
    config.target_parameters = [namings[0][name] for name in targets if is_fused_experts(targets[name])] or None
    config.base_model_name_or_path, config.revision, config.inference_mode = spec.name, spec.files.commit, True
    if wrapper or spec.model_class is not AutoModelForCausalLM:
        # For the CAUSAL_LM task, peft would load a different class, which does not have these layer names.
        loaded = type(wrapper or model)
        config.task_type = None
        config.auto_mapping = {"base_model_class": loaded.__name__, "parent_library": loaded.__module__}
    if spec.adapter and spec.adapter.use_rslora:
        config.use_rslora, config.lora_alpha = True, _int_if_whole(spec.adapter.alpha)
    config.save_pretrained(str(directory))
    pairs = {name: [adapters[key] for key in _keys(name, layer)] for name, layer in targets.items()}
    tensors = peft_tensors({theirs: pairs[ours] for naming in namings for ours, theirs in naming.items()})
    with writing(file := directory / "adapter_model.safetensors"):
        save_file(tensors, file, {"format": "pt"})


def is_adapter(name: str) -> bool:
    return _target_of(name) is not None


def rank_and_targets(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, list[str]]:
    """The settings that give adapters of these names and shapes, if every layer has the same ones."""
    targets = {name: _target_of(name) or "" for name in shapes}
    ends = {".".join(target.split(".")[-2 if len(shapes[name]) == 3 else -1 :]) for name, target in targets.items()}
    # In both kinds of layer, the first name is that of a down matrix.
    return shapes[min(shapes)][-2], sorted(ends)


def _keys(name: str, layer: nn.Module) -> tuple[str, str]:
    """The names of the down and up matrices of a target's adapter."""
    return adapter_keys(name if is_fused_experts(layer) else f"{name}.weight")


def _target_of(key: str) -> str | None:
    """The inverse of `_keys`. None for any other parameter."""
    match = _LINEAR_KEY.fullmatch(key) or _EXPERT_KEY.fullmatch(key)
    return ".".join(match.groups()) if match else None


def _merged(layer: nn.Module, weight: Tensor, down: Tensor, up: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    weight, down, up = map(_full_tensor, (weight, down, up))
    is_transposed = isinstance(layer, Conv1D) or getattr(layer, "is_transposed", False)
    left, right = (down.mT, up.mT) if is_transposed else (up, down)
    merged = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    # Merge one expert at a time, since a float32 copy of them all can take tens of gigabytes.
    for index in range(len(weight)) if weight.ndim == 3 else [...]:
        merged[index] = torch.addmm(weight[index].float(), left[index].float(), right[index].float(), alpha=scale)
    return merged


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _linear(targets: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    return {name: layer for name, layer in targets.items() if not is_fused_experts(layer)}


def _int_if_whole(number: float) -> Any:
    return int(number) if number.is_integer() else number


def _full_tensor(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _inject(spec: ModelSpec, module: nn.Module) -> dict[str, nn.Module]:
    """Freeze the model, add adapters that are yet to be initialised, and return their targets."""
    if find_spec("peft") is None:
        raise InputError("--lora-rank needs peft. Install the extra: pip install 'relax-backends[lora]'")
    from peft import inject_adapter_in_model
    from peft.tuners.lora import Linear

    from relax_backends.model.adapted_linear import AdaptedLinear

    assert spec.lora is not None
    targets = chosen_targets(spec, module)
    module.requires_grad_(False)
    if _linear(targets):
        config = _peft_config(spec, module, targets)
        with as_input_error(f"lora_target_modules: peft cannot adapt these layers of {spec.name}. Name others"):
            inject_adapter_in_model(config, module)
    for layer in module.modules():
        if type(layer) is Linear:
            layer.__class__ = AdaptedLinear
    rank = spec.lora.lora_rank
    for name, layer in targets.items():
        if is_fused_experts(layer):
            add_expert_adapter(layer, name.rpartition(".")[2], rank, spec.lora.adapter_alpha / rank)
    module.eval()
    return targets


def _peft_config(spec: ModelSpec, module: nn.Module, targets: Mapping[str, nn.Module]) -> Any:
    """peft's settings for the linear layers among the targets."""
    import peft

    assert spec.lora is not None
    targets = _linear(targets)
    ends = {name.rpartition(".")[2] for name in targets}
    # Use short names, unless they would also match in an encoder, or peft would take them to mean fused experts.
    reached = {name for name, _ in module.named_modules() if name.rpartition(".")[2] in ends}
    # With them, a wrapper's adapter would also load onto its text-only class, and change nothing there.
    is_short = reached == targets.keys() and not (_has_fused_experts(module) or spec.wrapper)
    return peft.LoraConfig(
        r=spec.lora.lora_rank,
        lora_alpha=_int_if_whole(spec.lora.adapter_alpha),
        target_modules=sorted(ends if is_short else targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in targets.values()),
        task_type=None if spec.wrapper else "CAUSAL_LM",
    )


def _has_fused_experts(module: nn.Module) -> bool:
    return any(weight.ndim == 3 and ".experts." in name for name, weight in module.named_parameters())
