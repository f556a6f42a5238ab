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


def process_tree(roots: set[psutil.Process]) -> set[psutil.Process]:
    """The `roots` that are still running, and their descendants. psutil guards against reused process ids."""
    found: set[psutil.Process] = set()
    for process in sorted(roots, key=lambda root: root.pid):
        with suppress(psutil.Error):
            if process not in found and process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.update([process, *process.children(recursive=True)])
    return found


def kill(processes: set[psutil.Process]) -> None:
    """Kill them and their descendants, and wait up to ten seconds until they are gone."""
    deadline = time.monotonic() + 10
    while (processes := process_tree(processes)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def kill_if_here(pid: int, born: float) -> bool:
    """Kill the process with this id and creation time, and return whether this machine had it."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).create_time() == born:
            kill({process})
            return True
    return False


def main(folder: str) -> None:
    processes: set[psutil.Process] = set()
    while True:
        # An orphan cannot be traced to its parent, so the tree is recorded while the parents are alive.
        if select.select([sys.stdin], [], [], 2)[0]:
            if not (lines := os.read(sys.stdin.fileno(), 1 << 20)):
                break
            for pid in lines.split():
                with suppress(psutil.Error):
                    processes.add(psutil.Process(int(pid)))
        processes = process_tree(processes)
    kill(processes)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
