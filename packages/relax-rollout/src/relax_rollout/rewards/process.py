"""The parent's handle on one worker process."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe

from relax_rollout.rewards.worker import STOP_SIGNALS

# multiprocessing would either fork a process that holds CUDA and threads, or run the user's script again.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from relax_rollout.rewards.worker import serve; serve(int(sys.argv[2]), int(sys.argv[3]))"
)
# Waits for its input to close, as it does however the parent dies, then kills its own process group.
# A thread in the worker could not do this while a C call holds the interpreter lock.
WATCHDOG = f"trap '' {' '.join(STOP_SIGNALS)}; read _; kill -s KILL 0"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class WorkerProcess:
    """A worker and its watchdog, in a process group that holds whatever a reward starts and gets no Ctrl-C."""

    def __init__(self) -> None:
        self.loaded: set[int] = set()
        their_requests, self.requests = Pipe(duplex=False)
        self.replies, their_replies = Pipe(duplex=False)
        with their_requests, their_replies:
            fds = (their_requests.fileno(), their_replies.fileno())
            path = json.dumps([str(entry) for entry in sys.path])
            self._watchdog = subprocess.Popen(["/bin/sh", "-c", WATCHDOG], stdin=subprocess.PIPE, process_group=0)
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-c", _BOOTSTRAP, path, *map(str, fds)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=fds,
                    process_group=self._watchdog.pid,
                    env=_ONE_THREAD | dict(os.environ),
                )
            except BaseException:
                self._watchdog.communicate()
                raise

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> int:
        """End the whole group, and return the worker's exit status."""
        if self._watchdog.returncode is None:  # Until it is reaped, no other group can have its id.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.communicate()
        self._process.kill()
        self.requests.close()
        self.replies.close()
        return self._process.wait()
