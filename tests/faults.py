"""Faults of the machine, brought about within the test's own process."""

import os
import resource
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def no_room_for(file):
    """The kernel fails any write that takes a file past half the size of this one."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path(file).stat().st_size // 2, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def make_read_only(folder, monkeypatch):
    """Root ignores permissions, so this patches `os.access` instead of changing them."""
    access = os.access
    monkeypatch.setattr(
        os, "access", lambda path, mode: access(path, mode) and Path(path).resolve() != Path(folder).resolve()
    )


def cut_short(file):
    os.truncate(file, Path(file).stat().st_size // 2)
