"""Importing torch and transformers without the garbage collector's cost."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_torch() -> Iterator[None]:
    """Use it only in a process that we own, and load no model inside: garbage from the block is never collected.

    These imports make objects that live until exit, and each collection, up to the one at exit, would scan them again.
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
