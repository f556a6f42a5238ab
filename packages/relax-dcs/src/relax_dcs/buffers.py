"""Flat buffers of bytes, on the host or on a GPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

HOST = torch.device("cpu")

_MULTIPLIER = 0x5851F42D4C957F2D

Checksum = Callable[[Tensor], int]


def allocate(size: int, device: torch.device = HOST) -> Tensor:
    if device == HOST and size:
        # numpy asks the kernel for huge pages, and torch does not.
        return torch.from_numpy(np.empty(size, np.uint8))
    return torch.empty(size, dtype=torch.uint8, device=device)


def synchronize(buffer: Tensor) -> None:
    """Wait for this process's copies to and from `buffer`, before another process uses it."""
    if buffer.is_cuda:
        torch.cuda.current_stream(buffer.device).synchronize()


def checksum_for(device: torch.device) -> Checksum:
    return xxh3 if device == HOST else weighted_sum


def xxh3(data: Tensor) -> int:
    return xxh3_64_intdigest(data.numpy().data) >> 1


def weighted_sum(data: Tensor) -> int:
    """A checksum that needs no copy to the host. Each step is invertible, so a change to any one word changes it."""
    words = _fold(_fold(data.view(torch.int64)).mul_(_MULTIPLIER))
    return int(words.mul_(torch.arange(1, 2 * len(words) + 1, 2, device=data.device)).sum())


def _fold(words: Tensor) -> Tensor:
    """Mix the high half into the low one, since a product carries changes only upwards."""
    return (words >> 32).bitwise_and_(0xFFFFFFFF).bitwise_xor_(words)
