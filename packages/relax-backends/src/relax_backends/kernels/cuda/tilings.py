"""How the attention kernels cut up their work."""

from typing import Literal, NamedTuple

from torch import Tensor

from relax_backends.kernels.cuda.launch import MIN_DOT_SIZE, power_of_two

Pass = Literal["forward", "query gradient", "key gradient", "decode"]


class Tiling(NamedTuple):
    query_block: int
    key_block: int
    num_warps: int
    num_stages: int
    """How many blocks are fetched at once."""


def tiling(name: Pass, size: int, query: Tensor) -> Tiling:
    """For heads of `size` channels. It fits the 99 KiB of a small GPU's shared memory."""
    row_bytes = power_of_two(size) * query.itemsize
    block = min(64, max(MIN_DOT_SIZE, 2**14 // row_bytes))
    stages = max(1, min(3 if name == "decode" else 2, 2048 // row_bytes))
    return Tiling(min(32, block) if name == "key gradient" else block, block, 4, stages)
