import subprocess
import sys

PROGRAM = """
import gc, sys, weakref
from relax_core.imports import importing_torch

class Cycle:
    def __init__(self):
        self.me = self

try:
    with importing_torch():
        sys.modules["torch"] = sys
        raise ImportError
except ImportError:
    pass
assert gc.isenabled() and gc.get_freeze_count()

with importing_torch():
    later = weakref.ref(Cycle())
gc.collect()
assert later() is None
"""


def test_collector_is_back_after_a_failed_import_and_later_garbage_is_still_freed():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
