"""Importing torch and transformers without the garbage collector's cost."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_torch() -> Iterator[None]:
    """For a process of our own. Load no model inside: garbage that the block leaves is never collected.

    These imports make objects that live for good, and each collection, up to the one at exit, would scan them again.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
