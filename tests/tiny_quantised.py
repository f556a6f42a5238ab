"""Tiny random models in the published FP8 and MXFP4 layouts, each with a twin that is dequantised by other code."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

# It is not square, and it leaves a partial block at the end of most matrices, as 128 does in DeepSeek-V3's 576 rows.
BLOCK = (20, 12)
CONFIGS = {
    "blocks": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK},
    "tensors": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    "mxfp4": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
}


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def save_quantised(source: Path, folder: Path, kind: str, extra=None) -> tuple[Path, Path]:
    """A quantised model shaped like `source` with the tensors `extra` added, and its dequantised twin."""
    torch.manual_seed(0)
    stored, values = {}, {}
    for name, weight in sorted((tensors_in(source) | (extra or {})).items()):
        if kind == "mxfp4" and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            parts, values[name] = _mxfp4(name, *weight.shape)
        elif kind != "mxfp4" and "_proj" in name and weight.ndim > 1 and "vis" not in name:
            parts, values[name] = _fp8(name, weight.shape, BLOCK if kind == "blocks" else None)
        else:
            values[name] = weight.bfloat16()
            parts = {name: values[name]}
        stored |= parts
    config = json.loads((source / "config.json").read_text()) | {"dtype": "bfloat16"}
    quantised, twin = (
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("*.safetensors*"))
        for name in ("quantised", "twin")
    )
    (twin / "config.json").write_text(json.dumps(config))
    save_file(values, twin / "model.safetensors")
    (quantised / "config.json").write_text(json.dumps(config | {"quantization_config": CONFIGS[kind]}))
    # A published shard may end between a weight and its scales. Here the last one holds nothing but scales.
    shards = {name: 3 if "scale" in name.rpartition(".")[2] else 1 + index % 2 for index, name in enumerate(stored)}
    files = {name: f"model-0000{shard}-of-00003.safetensors" for name, shard in shards.items()}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in stored.items() if files[name] == file}, quantised / file)
    (quantised / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return quantised, twin


def _fp8(name, shape, block):
    codes = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    if block is None:
        scale = (0.002 + 0.002 * torch.rand(())).bfloat16()
        activations = {name.removesuffix("weight") + "activation_scale": torch.ones((), dtype=torch.bfloat16)}
        return {name: codes, f"{name}_scale_inv": scale, **activations}, codes.float() * scale.float()
    rows, columns = (torch.arange(size) // step for size, step in zip(shape[-2:], block, strict=True))
    scales = 0.001 + 0.003 * torch.rand(*shape[:-2], rows[-1] + 1, columns[-1] + 1)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * scales[..., rows[:, None], columns]


def _mxfp4(name, experts, inputs, outputs):
    """32 inputs share a power of two. Each is a sign, two exponent bits and a mantissa bit, low nibble first."""
    codes = torch.randint(16, (experts, outputs, inputs)).numpy()
    scales = torch.randint(121, 125, (experts, outputs, inputs // 32)).numpy()
    sign, exponent, mantissa = codes >> 3, (codes >> 1) & 3, codes & 1
    values = (-1.0) ** sign * np.where(exponent, 2.0 ** (exponent - 1) * (1 + mantissa / 2), mantissa / 2)
    values *= 2.0 ** (scales[..., np.arange(inputs) // 32] - 127)
    blocks = (codes[..., 0::2] + 16 * codes[..., 1::2]).reshape(experts, outputs, -1, 16)
    parts = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return (
        {key: torch.tensor(part, dtype=torch.uint8) for key, part in parts.items()},
        torch.tensor(values, dtype=torch.float32).mT.contiguous(),
    )
