"""A worker process: the parent's handle on it, and the loop that it runs.

Every worker imports this module, so it imports nothing heavy. A task's loader brings what that task needs.
"""

import inspect
import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any

from relax_rollout.rewards.outcome import Failure
from relax_rollout.rewards.process_group import STOP_SIGNALS, ProcessGroup

LOAD, CALL = "load", "call"

# multiprocessing would either fork a process that holds CUDA and threads, or run the user's script again.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from relax_rollout.rewards.worker import serve; serve(int(sys.argv[2]), int(sys.argv[3]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class WorkerProcess(ProcessGroup):
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.loaded_tasks: set[int] = set()
        child_requests, self.requests = Pipe(duplex=False)
        self.replies, child_replies = Pipe(duplex=False)
        with child_requests, child_replies:
            fds = (child_requests.fileno(), child_replies.fileno())
            path = json.dumps([str(entry) for entry in sys.path])
            argv = [sys.executable, "-P", "-u", "-c", _BOOTSTRAP, path, *map(str, fds)]
            variables = {**_ONE_THREAD, **os.environ, **environment}
            super().__init__(argv, stdin=subprocess.DEVNULL, pass_fds=fds, env=variables)

    def kill(self) -> int:
        status = super().kill()
        self.requests.close()
        self.replies.close()
        return status


def serve(request_fd: int, reply_fd: int) -> None:
    """Answer `(verb, task id, pickle)` requests. They have their own pipes, so a reward is free to print."""
    # Use an empty handler, because the programs that a reward starts would inherit SIG_IGN.
    for name in STOP_SIGNALS:
        signal.signal(signal.Signals[f"SIG{name}"], lambda *_: None)
    for fd in (request_fd, reply_fd):
        os.set_inheritable(fd, False)
    requests, replies = Connection(request_fd, writable=False), Connection(reply_fd, readable=False)
    functions: dict[int, Callable[[Any], Any]] = {}
    while True:
        try:
            verb, task_id, data = requests.recv()
        except EOFError:
            return
        reply = None
        try:
            if verb == LOAD:
                functions[task_id] = pickle.loads(data)()
            else:
                reply = functions[task_id](pickle.loads(data))
        except BaseException as error:  # sys.exit() in a reward is one more way to fail.
            reply = Failure.from_exception(error)
        replies.send(reply)


def awaited(result: Any) -> Any:
    """Run an awaitable result to its end. A lambda or a decorator can hide that a function is async."""
    if not inspect.isawaitable(result):
        return result
    import asyncio

    return asyncio.run(asyncio.wait_for(result, timeout=None))
