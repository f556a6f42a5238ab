"""Runs `train-llm` in a child process that sends itself real signals at a chosen moment."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

from relax_app.cli import main
from runkit.stop_signal import SAME_SIGNAL_SECONDS


def run_interrupted(flags, *signals, after, call=1, once="."):
    """The signals come when the function `after` returns for the `call`th time. With two, it then hangs.

    They wait until the path `once` exists, such as a checkpoint that is being saved in the background.
    """
    command = [sys.executable, "-P", __file__, flags, after, once, *(str(int(number)) for number in (call, *signals))]
    with Path("child.log").open("w") as log:
        code = subprocess.run(command, stderr=log, timeout=180).returncode
    return SimpleNamespace(code=code, log=Path("child.log").read_text())


def _child(flags, after, once, call, *signals):
    owner_name, _, name = after.rpartition(".")
    owner, calls = resolve_name(owner_name), []
    original = getattr(owner, name)

    def then_signal(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(None)
        if len(calls) == call:
            while not Path(once).exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signals[0])
            for number in signals[1:]:
                # Two identical signals count as one unless the first has been handled.
                while "A second one" not in Path("child.log").read_text():
                    time.sleep(0.01)
                time.sleep(SAME_SIGNAL_SECONDS)
                os.kill(os.getpid(), number)
                threading.Event().wait()
        return result

    setattr(owner, name, then_signal)
    sys.exit(main(flags.split()))


if __name__ == "__main__":
    _child(*sys.argv[1:4], *map(int, sys.argv[4:]))
