"""Runs `train-llm` in a child process that sends itself real signals at a chosen moment."""

import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path
from pkgutil import resolve_name

from end_to_end.jobs import Outcome
from relax_app.cli import main
from runkit.stop_signal import SAME_SIGNAL_SECONDS

# Children are forked from one server, so torch and transformers are imported once for them all.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["relax_app.actions", "transformers.models.llama.modeling_llama"])


def run_doomed(flags, *signals, after, call=1):
    """The signals come when the function `after` returns for the `call`th time. With two, it then hangs."""
    child = _CONTEXT.Process(target=_child, args=(Path.cwd(), flags, signals, after, call))
    child.start()
    child.join(180)
    code = child.exitcode
    child.kill()
    return Outcome(code, "", Path("child.log").read_text())


def _child(folder, flags, signals, after, call):
    os.chdir(folder)
    os.dup2(os.open("child.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    owner_name, _, name = after.rpartition(".")
    owner, calls = resolve_name(owner_name), []
    original = getattr(owner, name)

    def then_signal(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), signals[0])
            for number in signals[1:]:
                # Two of a kind merge into one unless the first has been handled.
                while "A second one" not in Path("child.log").read_text():
                    os.sched_yield()
                time.sleep(SAME_SIGNAL_SECONDS)
                os.kill(os.getpid(), number)
                threading.Event().wait()
        return result

    setattr(owner, name, then_signal)
    sys.exit(main(flags.split()))
