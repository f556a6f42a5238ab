"""Turns the file errors of the model libraries into errors that a user can act on."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from relax_core import InputError


@contextmanager
def as_input_error(cause: str) -> Iterator[None]:
    """Re-raise any error as a one-line InputError that starts with `cause`. A full disk or memory passes through."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        detail = str(error).strip().partition("\n")[0]
        raise InputError(f"{cause} ({detail})") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Re-raise a failed write, such as one to a full disk, as an OSError that names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise
    except Exception as error:
        # safetensors and tokenizers pass on only the text of Rust's error.
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error
        raise
