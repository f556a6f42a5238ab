"""Where a process is: read by itself, or from outside if it is frozen."""

import asyncio
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

_FRAMES_SHOWN = 12
_SPY_SECONDS = 10
_SERIAL = re.compile(r"[-_]([0-9a-f]{6,}|\d+)")
"""What tells apart threads of one kind, and would keep equal stacks from being shown once."""
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_OWN_PLUMBING = ("hangs", "private", "replica", "runtime", "stacks", "status", "tree", "watchdog")
_PLUMBING = ("/ray/", "/uvloop/", "/_cygrpc/", *(f"/relax_core/cluster/{module}.py" for module in _OWN_PLUMBING))


@dataclass(frozen=True)
class Whereabouts:
    stacks: str
    serving: list[str] = field(default_factory=list)
    """The methods that it has been called for, and has not returned from."""
    waits_for: list[str] = field(default_factory=list)
    """Its own open calls to other processes."""
    is_frozen: bool = False


def own_stacks() -> str:
    """This process's threads and tasks, innermost call last. Idle ones are left out, and equal ones are counted."""
    names = {thread.ident: _SERIAL.sub("", thread.name) for thread in threading.enumerate()}
    found = Counter(
        (f"thread {names.get(ident, 'of a library')}", _shown(reversed([*traceback.walk_stack(frame)])))
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    )
    found.update(("task", _shown(_awaited(task.get_coro()))) for task in asyncio.all_tasks())
    return "\n".join(
        f"{title}{f' (x{count})' if count > 1 else ''}:\n{frames}"
        for (title, frames), count in sorted(found.items(), key=lambda item: (item[0][0] == "task", item[0]))
        if frames
    )


def spied_stacks(pid: int, born: float) -> str | None:
    """None if this machine has no such process. It uses py-spy, which comes with Ray."""
    with suppress(psutil.Error):
        if psutil.Process(pid).create_time() == born:
            return _spy(pid)
    return None


def _spy(pid: int) -> str:
    spy = shutil.which("py-spy", path=Path(sys.executable).parent) or "py-spy"
    try:
        # Without --nonblocking it would pause the process, and wait for ever for one that is stopped already.
        command = [spy, "dump", "--nonblocking", "--pid", str(pid)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=_SPY_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"py-spy could not read its stacks: {error}"
    if result.returncode:
        return f"py-spy could not read its stacks: {result.stderr.strip()[:300]}"
    # What comes before the threads is the command line, which may hold a secret.
    threads = [[line.strip() for line in thread.splitlines()] for thread in result.stdout.split("\nThread ")[1:]]
    stacks = {title: [line for line in lines if line and "(threading.py:" not in line] for title, *lines in threads}
    return "\n".join(
        f"thread {title}:" + "".join(f"\n  {line}" for line in reversed(lines[:_FRAMES_SHOWN]))
        for title, lines in stacks.items()
        if lines
    )


def _awaited(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


def _shown(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Without the frames of Python, Ray and the runtime, except an innermost one, which shows the kind of wait."""
    places = [(frame.f_code, line) for frame, line in frames]
    if all(_is_plumbing(code.co_filename) for code, _ in places):
        return ""
    places = [place for place in places[:-1] if not _is_plumbing(place[0].co_filename)] + places[-1:]
    return "\n".join(
        f"  {code.co_name} ({'/'.join(Path(code.co_filename).parts[-3:])}:{line})"
        for code, line in places[-_FRAMES_SHOWN:]
    )


def _is_plumbing(file: str) -> bool:
    is_standard = file.startswith((_STANDARD_LIBRARY, "<")) and "-packages" not in file
    return is_standard or any(part in file for part in _PLUMBING)
