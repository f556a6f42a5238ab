"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def requires_extra(extra: str) -> Iterator[None]:
    """Makes a failed import within the block name the extra that provides the module."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error.name} is not installed. Install gsp-agents with its `{extra}` extra."
        raise ModuleNotFoundError(message, name=error.name) from None
