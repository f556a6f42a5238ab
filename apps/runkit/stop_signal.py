"""Ctrl-C and SIGTERM as a request that the training loop answers when it is safe to."""

import logging
import os
import signal
import threading
from types import FrameType
from typing import Any, Self

logger = logging.getLogger(__name__)


class StopSignal:
    """The first signal sets `requested`; the second raises KeyboardInterrupt. Inert off the main thread.

    With `owns_process` the second ends the process instead. An exception would wait for threads that are deep in
    tensor code, and a run folder survives an end at any moment.
    """

    def __init__(self, *, owns_process: bool = False) -> None:
        self._owns_process = owns_process
        self._received: int | None = None
        self._previous: dict[signal.Signals, Any] = {}

    @property
    def requested(self) -> bool:
        return self._received is not None

    @property
    def exit_code(self) -> int:
        """What a shell reports for a process that the signal ended, or 0 if none came."""
        return 0 if self._received is None else 128 + self._received

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            # None stands for a handler set outside Python, which cannot be put back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.requested and self._owns_process:
            try:
                show_cursor = b"\x1b[?25h\n" if os.isatty(2) else b""  # The progress bar hides it.
                os.write(2, show_cursor + b"interrupted: the run keeps its last checkpoint, if it has one\n")
            finally:
                os._exit(128 + number)
        if self.requested:
            raise KeyboardInterrupt
        self._received = number
        logger.warning("%s: saving the run, then stopping. A second one quits at once.", signal.Signals(number).name)
