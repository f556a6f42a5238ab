"""torch's CPU settings for small networks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """Within the block, torch uses `count` threads and flushes denormal numbers to zero."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    # The weights and Adam state of dead units decay into denormals, which a CPU multiplies many times slower.
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)
