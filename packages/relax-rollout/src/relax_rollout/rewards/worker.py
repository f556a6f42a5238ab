"""The program that a worker process runs."""

import os
import pickle
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from relax_rollout.rewards.outcome import Failure

LOAD = "load"
CALL = "call"
STOP_SIGNALS = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "XCPU")
"""A scheduler sends these to every process of a job, and workers must outlive them while the trainer saves."""


def serve(request_fd: int, reply_fd: int) -> None:
    """Answer `(verb, task id, pickle)` requests. They have their own pipes, so a reward is free to print."""
    # A handler, because SIG_IGN would be inherited by the programs that a reward starts.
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
