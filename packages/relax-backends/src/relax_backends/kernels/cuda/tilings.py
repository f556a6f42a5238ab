"""How the attention kernels cut up their work."""

from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from relax_backends.kernels.cuda.launch import MIN_DOT_SIZE, power_of_two

Pass = Literal["forward", "query gradient", "key gradient", "decode"]


class Tiling(NamedTuple):
    query_block: int
    key_block: int
    num_warps: int
    num_stages: int
    """Reading a block's index takes a stage too, so it takes five to fetch keys well ahead of their use."""


_ON_HOPPER: dict[int, dict[Pass, Tiling]] = {
    64: {"forward": Tiling(128, 64, 4, 5), "key gradient": Tiling(128, 64, 4, 3)},
    128: {"forward": Tiling(128, 64, 8, 5), "key gradient": Tiling(64, 64, 4, 2), "decode": Tiling(32, 32, 4, 3)},
    256: {
        "forward": Tiling(128, 32, 8, 5),
        "query gradient": Tiling(128, 32, 8, 3),
        "key gradient": Tiling(64, 64, 8, 3),
    },
}
"""By head size, where a sweep in bfloat16 on an H100 found one that beats the usual tiling."""


def tiling(name: Pass, size: int, query: Tensor) -> Tiling:
    """For heads of `size` channels. The usual one fits the 99 KiB of a small GPU's shared memory."""
    if query.itemsize == 2 and is_hopper(query.device) and name in (tuned := _ON_HOPPER.get(power_of_two(size), {})):
        return tuned[name]
    row_bytes = power_of_two(size) * query.itemsize
    block = min(64, max(MIN_DOT_SIZE, 2**14 // row_bytes))
    stages = max(1, min(3 if name == "decode" else 2, 2048 // row_bytes))
    return Tiling(min(32, block) if name == "key gradient" else block, block, 4, stages)


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
