"""Running out of memory, as a message that names what to change."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    """A plan's estimate cannot know what other programs take."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch has a class of its own for a GPU, and on a CPU raises a plain RuntimeError in its allocator's name.
        by_torch = type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error)
        if not (by_torch or isinstance(error, MemoryError)):
            raise
        raise MemoryError(f"Out of memory. {advice} --load continues a run from its last checkpoint.") from error
