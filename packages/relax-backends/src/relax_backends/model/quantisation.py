"""The two quantised formats that models are published in and that load, by being dequantised: FP8 and MXFP4.

transformers' own FP8 loader infers the block size from the number of scales, which is wrong for a matrix that ends
in a partial block, as DeepSeek-V3's do. Nor does it dequantise the weights that it drops, which an export needs.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from relax_core import InputError

CONFIG_KEY = "quantization_config"
_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_DEFAULT_BLOCK = (128, 128)


@dataclass(frozen=True)
class Quantisation:
    method: str
    """fp8 or mxfp4."""
    block: tuple[int, int] | None = None
    """In FP8, the rows and columns that share a scale. None if each matrix has one scale, as in Mistral's models."""


@dataclass(frozen=True, eq=False)
class QuantisedWeight:
    """Dequantised whenever it is indexed, so that it can stand in for a safetensors slice."""

    codes: Tensor
    scales: Tensor
    quantisation: Quantisation

    @property
    def shape(self) -> torch.Size:
        if self.quantisation.method == "fp8":
            return self.codes.shape
        experts, outputs, blocks, size = self.codes.shape
        return torch.Size([experts, 2 * size * blocks, outputs])

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, slice) and len(self.shape) == 3 and len(self.scales) == len(self.codes):
            # Each expert has its own scales, so the others need not be dequantised.
            experts = replace(self, codes=self.codes[index], scales=self.scales[index])
            return experts[...] if len(experts.codes) else torch.empty(experts.shape)
        if self.quantisation.method == "mxfp4":
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            # bfloat16 holds every MXFP4 value exactly.
            return convert_moe_packed_tensors(self.codes, self.scales, dtype=torch.bfloat16)[index]
        values, scales = self.codes.float(), self.scales.float()
        if self._has_one_scale:
            return values.mul_(scales.reshape(*self.shape[:-2], 1, 1))[index]
        assert self.quantisation.block is not None
        height, width = self.quantisation.block
        by_column = scales.repeat_interleave(width, -1)[..., : self.shape[-1]]
        for rows, row_scales in zip(values.split(height, -2), by_column.split(1, -2), strict=True):
            rows.mul_(row_scales)
        return values[index]

    @property
    def scales_fit(self) -> bool:
        codes, scales, block = self.codes, self.scales, self.quantisation.block
        if self.quantisation.method == "mxfp4":
            return codes.ndim == 4 and scales.shape == codes.shape[:-1] and scales.dtype is codes.dtype is torch.uint8
        if codes.ndim < 2 or codes.dtype not in _FP8_TYPES or not scales.is_floating_point():
            return False
        if block is None or self._has_one_scale:
            return self._has_one_scale
        return scales.shape == (*codes.shape[:-2], -(-codes.shape[-2] // block[0]), -(-codes.shape[-1] // block[1]))

    @property
    def _has_one_scale(self) -> bool:
        return self.scales.numel() == self.codes.shape[:-2].numel()


def take_quantisation(architecture: Any, title: str, remedy: str) -> Quantisation | None:
    """Read and remove the model's `quantization_config`, so that transformers builds ordinary layers."""
    found = [stated for config in _configs(architecture) if (stated := vars(config).pop(CONFIG_KEY, None))]
    if not found:
        return None
    method = found[0].get("quant_method") or "an unnamed method"
    if method not in ("fp8", "mxfp4"):
        raise InputError(f"{title} is quantised with {method}, and only fp8 and mxfp4 can be loaded. {remedy}.")
    block = found[0].get("weight_block_size", _DEFAULT_BLOCK) if method == "fp8" else None
    match block:
        case None:
            return Quantisation(method)
        case [int(height), int(width)] if min(height, width) > 0:
            return Quantisation(method, (height, width))
    raise InputError(f"{title} has the weight_block_size {block}, which is not two positive integers.")


def with_scales(
    shard: Mapping[str, Tensor], everything: Mapping[str, Tensor], quantisation: Quantisation
) -> dict[str, Tensor | QuantisedWeight]:
    """A shard's weights, under their unquantised names. A weight's scales may be in another shard."""
    codes_end, scales_end = ("", "_scale_inv") if quantisation.method == "fp8" else ("_blocks", "_scales")
    weights: dict[str, Tensor | QuantisedWeight] = {}
    for key, tensor in shard.items():
        name = key.removesuffix(codes_end)
        if key.endswith((scales_end, "activation_scale")):
            continue
        if (scales := everything.get(name + scales_end)) is not None:
            weights[name] = weight = QuantisedWeight(tensor, scales, quantisation)
            if not weight.scales_fit:
                raise ValueError(f"the scales of {key}, {_describe(scales)}, do not fit its {_describe(tensor)}")
        elif tensor.itemsize == 1 and tensor.dtype is not torch.bool:
            raise ValueError(f"{key}, whose type is {tensor.dtype}, has no scales named {name}{scales_end}")
        else:
            weights[key] = tensor
    return weights


def _describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} of {tensor.dtype}"


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        yield from _configs(part)
