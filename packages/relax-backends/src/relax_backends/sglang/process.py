"""A launched server or router, with all its children."""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from relax_backends.sglang.commands import Command
from relax_core import InputError, RunError

_TAIL_BYTES, _TAIL_LINES = 6000, 25
_INSTALL_HINT = "Run `make backends`, and pass --sglang-python .backends/sglang/bin/python."


class Process:
    """The server leads its own process group, which is killed when our process ends for any reason."""

    def __init__(self, command: Command, folder: Path) -> None:
        self.command = command
        self.log = folder / f"{command.name}.log"
        self._workers: list[psutil.Process] = []
        self._shared_memory: list[Path] = []
        self._stopped_since: float | None = None
        with self.log.open("wb") as log:
            try:
                # The launcher kills the group when its stdin closes, which happens when our process ends.
                self._leader = subprocess.Popen(
                    command.arguments,
                    env=command.environment,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except OSError as error:
                python = command.arguments[0]
                raise InputError(f"sglang_python: cannot run {python} ({error.strerror}). {_INSTALL_HINT}") from error
        self.pid = self._leader.pid

    @property
    def exited(self) -> bool:
        return self._leader.poll() is not None

    def record_workers(self) -> None:
        """Call this once the server is ready. From then on, losing any of SGLang's worker processes is a fault."""
        with suppress(psutil.Error):
            leader = psutil.Process(self.pid)
            self._workers = [leader, *(child for child in leader.children() if child.name().startswith("sglang"))]
            mapped = {region.path for worker in self._workers for region in worker.memory_maps()}
            self._shared_memory = [Path(path) for path in mapped if path.startswith("/dev/shm/sglang")]

    def fault(self, frozen_after: float) -> str | None:
        """What is wrong with it, if anything. It never waits."""
        statuses = {_status(worker) for worker in self._workers}
        now = time.monotonic()
        self._stopped_since = (self._stopped_since or now) if psutil.STATUS_STOPPED in statuses else None
        if self.exited:
            what = f"exited with status {self._leader.returncode}"
        elif statuses & {psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE}:
            what = "lost one of its processes"
        elif self._stopped_since and now - self._stopped_since > frozen_after:
            what = "is frozen"
        else:
            return None
        return f"SGLang's {self.command.name} (process {self.pid}) {what}. Its log is {self.log}."

    def start_error(self, what: str) -> Exception:
        """The error for a failed start. It is an InputError if the log shows a mistake in the user's settings."""
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - _TAIL_BYTES))
            tail = "\n".join(log.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])
        if missing := re.search(
            r"No (?:module named|package metadata was found for) '?(sglang\w*)'?$", tail, re.MULTILINE
        ):
            return InputError(f"sglang_python: {self.command.arguments[0]} has no {missing[1]}. {_INSTALL_HINT}")
        if usage := re.search(r": error: ((?:unrecognized arguments|argument|ambiguous option).*)", tail):
            return InputError(f"sglang_options: SGLang refuses its flags ({usage[1]}).")
        return RunError(f"SGLang's {self.command.name} {what}. Its log, {self.log}, ends:\n{tail}")

    def kill(self) -> None:
        # It has nothing to save, and would answer SIGTERM by waiting for its requests.
        if self._leader.stdin and not self._leader.stdin.closed:
            self._leader.stdin.close()
            if not self.exited:  # Otherwise the launcher has ended the group, whose id may be another's by now.
                with suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)

    def wait(self, deadline: float) -> None:
        """After `kill`, wait until its processes are gone and so have released their GPU memory."""
        gone = (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)
        while time.monotonic() < deadline and not (self.exited and all(_status(w) in gone for w in self._workers)):
            time.sleep(0.02)
        for path in self._shared_memory:
            path.unlink(missing_ok=True)


def _status(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
