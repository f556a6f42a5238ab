"""Errors that tell the user what to change."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UsageError(ValueError):
    """Invalid input. The message says what to change, so it is shown without a traceback."""


def did_you_mean(wrong: str, valid: Iterable[str]) -> str:
    """A clause to append that names the nearest valid word, or nothing if none is near."""
    by_lower_case = {name.lower(): name for name in valid}
    nearest = difflib.get_close_matches(wrong.lower(), by_lower_case, n=1, cutoff=0.5)
    return f"; did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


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
