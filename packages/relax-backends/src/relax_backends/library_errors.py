"""What the model libraries raise over files, as errors that a user can act on."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from relax_core import InputError


@contextmanager
def blaming(cause: str) -> Iterator[None]:
    """Turn whatever is raised over a user's files or settings into one line."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):  # As in a download.
            raise
        detail = str(error).strip().partition("\n")[0]
        raise InputError(f"{cause} ({detail})") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A write that the system refuses, as on a full disk, becomes an OSError that names `path`."""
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
