"""Running out of memory, as a message that names what to change."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from relax_core import RunError


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """The plan's estimate cannot know what other programs take."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU torch raises a plain RuntimeError, in its allocator's name.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise RunError(
            "Out of memory. Lower --max-tokens-per-gpu or set --gradient-checkpointing (for training), or lower "
            "--kv-cache-gib (for generation). --load continues the run from its last checkpoint."
        ) from error
