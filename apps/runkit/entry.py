"""Runs a command's body: sets up logging, and turns expected errors into a message and an exit code."""

import errno
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from runkit.errors import UsageError
from runkit.secrets import print_scrubbed_traceback, scrubbed
from runkit.streams import guarded_streams

_OUR_LOGGERS = ("relax_", "gsp_", "swarm_", "runkit")
_MAKE_ROOM = "A run keeps its last checkpoint: make room, continue it with --load, and consider --keep-checkpoints."
_DISK_ADVICE = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _MAKE_ROOM),
    errno.EROFS: "Write to another folder.",
}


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
    expected = (OSError, MemoryError, *failures, *usage_errors)
    sys.excepthook = print_scrubbed_traceback
    with guarded_streams(), _logging_to_stderr():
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
