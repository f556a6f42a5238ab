"""A program that outlives the driver to remove a private cluster: `sweeper.py FOLDER`.

It reads process ids, one a line. When its input ends, as it does however the driver ends, it kills those processes
and all that they started, and deletes the folder. Ray alone would leave its files and any frozen worker.
"""

import os
import select
import shutil
import sys
import time
from contextlib import suppress

import psutil


def family(elders: set[psutil.Process]) -> set[psutil.Process]:
    """Those of `elders` that still run, and their descendants. psutil tells a reused id from its first owner."""
    found: set[psutil.Process] = set()
    for process in sorted(elders, key=lambda elder: elder.pid):
        with suppress(psutil.Error):
            if process not in found and process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.update([process, *process.children(recursive=True)])
    return found


def kill(processes: set[psutil.Process], seconds: float = 10) -> None:
    """Kill them and their descendants, and wait until they are gone."""
    deadline = time.monotonic() + seconds
    while (processes := family(processes)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def kill_if_here(pid: int, born: float) -> bool:
    """Whether this machine had that very process."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).create_time() == born:
            kill({process})
            return True
    return False


def main(folder: str) -> None:
    processes: set[psutil.Process] = set()
    while True:
        # An orphan cannot be traced to its parent, so the family is noted while it is whole.
        if select.select([sys.stdin], [], [], 2)[0]:
            if not (lines := os.read(sys.stdin.fileno(), 1 << 20)):
                break
            for pid in lines.split():
                with suppress(psutil.Error):
                    processes.add(psutil.Process(int(pid)))
        processes = family(processes)
    kill(processes)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
