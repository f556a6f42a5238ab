"""A child process that cannot outlive its parent, and whose own children cannot either."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

STOP_SIGNALS = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "XCPU")
"""A scheduler sends these to every process of a job, and workers must outlive them while the trainer saves."""

# The watchdog's stdin closes however the parent dies, and it then kills its own process group.
# A thread in the child could not do this while a C call holds the interpreter lock.
_WATCHDOG = f"trap '' {' '.join(STOP_SIGNALS)}; read _; kill -s KILL 0"


class ProcessGroup:
    """Runs `argv` beside a watchdog, in a new process group that gets no Ctrl-C. `options` go to `Popen`."""

    def __init__(self, argv: Sequence[str], **options: Any) -> None:
        self._watchdog = subprocess.Popen(["/bin/sh", "-c", _WATCHDOG], stdin=subprocess.PIPE, process_group=0)
        try:
            self._process = subprocess.Popen(argv, process_group=self._watchdog.pid, **options)
        except BaseException:
            self._watchdog.communicate()
            raise

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> int:
        """Kill the whole group, and return the exit status of `argv`."""
        if self._watchdog.returncode is None:  # Until the watchdog is reaped, no other group can have its id.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.communicate()
        self._process.kill()
        return self._process.wait()


def describe_exit(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"exit code {status}"
