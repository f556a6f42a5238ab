"""Reports the packages' errors as the user's mistakes."""

from collections.abc import Iterator
from contextlib import contextmanager

from runkit import UsageError


@contextmanager
def as_usage_errors() -> Iterator[None]:
    """The packages raise ValueError for unfit settings and files, and ModuleNotFoundError for a missing extra."""
    try:
        yield
    except (ValueError, ModuleNotFoundError) as error:
        raise UsageError(str(error)) from None
