"""Runs a command's body: sets up its streams and logging, and turns expected errors into an exit code."""

import errno
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from runkit.errors import UsageError
from runkit.secrets import print_scrubbed_traceback, scrubbed

_OUR_LOGGERS = ("relax_", "gsp_", "swarm_", "runkit")
_MAKE_ROOM = "A run keeps its last checkpoint: make room, continue it with --load, and consider --keep-checkpoints."
_DISK_ADVICE = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _MAKE_ROOM),
    errno.EROFS: "Write to another folder.",
}
_NO_READER = (errno.EPIPE, errno.ECONNRESET, errno.EIO, errno.EBADF)

pipe_closed = threading.Event()
"""Set once a pipe's other end has closed, as with `| head`."""


def run_main(
    body: Callable[[], int | None],
    *,
    usage_errors: tuple[type[Exception], ...] = (),
    failures: tuple[type[Exception], ...] = (),
) -> int:
    """Run `body` and return an exit code: 2 for a usage error, 1 for a failure, 130 for an interrupt.

    Any other exception is a bug and keeps its traceback.
    """
    usage_errors += (UsageError,)
    expected: tuple[type[Exception], ...] = (OSError, MemoryError, *failures, *usage_errors)
    sys.excepthook = print_scrubbed_traceback
    with _guarded_streams(), _logging_to_stderr():
        try:
            code = body() or 0
            sys.stdout.flush()
            return code
        except expected as error:
            _print_error(error)
            return 2 if isinstance(error, usage_errors) else 1
        except KeyboardInterrupt:
            sys.stderr.write("interrupted\n")
            return 130


def _print_error(error: Exception) -> None:
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.errno in _DISK_ADVICE:
        text = f"{error.filename or 'cannot write'}: {error.strerror}. {_DISK_ADVICE[error.errno]}"
    sys.stderr.write(f"error: {scrubbed(text)}\n")


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each line, because the progress bar replaces it to print above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
            sys.stderr.write(f"{level}{scrubbed(self.format(record))}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    handler = _StderrHandler()
    # Show INFO for our packages only. It takes a filter, because a logger's level cannot be set by prefix.
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name.startswith(_OUR_LOGGERS))
    root = logging.getLogger()
    previous_level = root.level
    root.addHandler(handler)
    root.setLevel(logging.INFO)
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.setLevel(previous_level)


class _GuardedStream:
    """Keeps a closed terminal or pipe from crashing a run before it has saved."""

    def __init__(self, stream: TextIO, *, holds_results: bool) -> None:
        self._stream, self._holds_results = stream, holds_results

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            if not self._stream.closed:
                action()
        except OSError as error:
            if error.errno == errno.EPIPE:
                pipe_closed.set()
            # Child processes, C code and the flush at exit would fail in the same way.
            with suppress(OSError):
                _point_at_null(self._stream.fileno())
            if self._holds_results and error.errno not in _NO_READER:
                raise


@contextmanager
def _guarded_streams() -> Iterator[None]:
    """Within it, a write raises only if stdout is redirected to a file that fails, such as on a full disk."""
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:  # The next file to be opened would get this number, and with it every message.
            _point_at_null(descriptor)
    before = sys.stdout, sys.stderr
    with open(os.devnull, "w", encoding="utf-8") as null:  # noqa: PTH123
        guards: Any = (
            _GuardedStream(sys.stdout or null, holds_results=True),
            _GuardedStream(sys.stderr or null, holds_results=False),
        )
        sys.stdout, sys.stderr = guards
        try:
            yield
        finally:
            for guard in guards:
                with suppress(OSError):
                    guard.flush()
            sys.stdout, sys.stderr = before
            pipe_closed.clear()


def _point_at_null(descriptor: int) -> None:
    if (null := os.open(os.devnull, os.O_RDWR)) != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)
