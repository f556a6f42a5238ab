"""Guards stdout and stderr, so that a closed terminal or pipe does not crash a run before it has saved."""

import errno
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

_NO_READER = (errno.EPIPE, errno.ECONNRESET, errno.EIO, errno.EBADF)

pipe_closed = threading.Event()
"""Set once a pipe's other end has closed, as with `| head`."""


class _Guarded:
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
def guarded_streams() -> Iterator[None]:
    """Within it, a write raises only if stdout is redirected to a file that fails, such as on a full disk."""
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:  # The next file to be opened would get this number, and with it every message.
            _point_at_null(descriptor)
    before = sys.stdout, sys.stderr
    with open(os.devnull, "w", encoding="utf-8") as null:  # noqa: PTH123
        guards: Any = (
            _Guarded(sys.stdout or null, holds_results=True),
            _Guarded(sys.stderr or null, holds_results=False),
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
