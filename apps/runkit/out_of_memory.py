"""Running out of memory, as a message that names what to change."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    """A run can pass its memory check and still run out, because other programs use memory too."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch raises OutOfMemoryError on a GPU, and on a CPU a plain RuntimeError that names its allocator.
        by_torch = type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error)
        if not (by_torch or isinstance(error, MemoryError)):
            raise
        raise MemoryError(f"Out of memory. {advice} --load continues a run from its last checkpoint.") from error
