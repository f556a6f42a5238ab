"""Turns signals into a stop request, which the training loop acts on at its next safe point."""

import logging
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, ClassVar, Self

logger = logging.getLogger(__name__)

SAME_SIGNAL_SECONDS = 1.0
"""A repeat within this time is ignored: a wrapper such as `uv run` forwards signals that we have already had."""

_ALWAYS = (signal.SIGINT, signal.SIGTERM)
# Handled only if they would end the process, so that nohup and a host program's own handlers keep working.
_IF_FATAL = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM)
# Only these force an exit when repeated. Terminals, schedulers and the kernel repeat the others on their own.
_QUIT_IF_REPEATED = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)


class StopSignal:
    """The first signal sets `requested`; a second raises KeyboardInterrupt. Does nothing off the main thread.

    With `owns_process` the second ends the process instead. An exception would wait for threads that are busy in
    torch, and a run folder stays consistent whenever the process ends.
    """

    _entered: ClassVar[list["StopSignal"]] = []

    def __init__(self, *, owns_process: bool = False) -> None:
        self._owns_process = owns_process
        self._received: dict[int, float] = {}
        """When each signal first came."""
        self._previous: dict[signal.Signals, Any] = {}

    @property
    def requested(self) -> bool:
        return bool(self._received)

    @property
    def exit_code(self) -> int:
        """What a shell reports for a process that the signal ended, or 0 if none came."""
        return 128 + next(iter(self._received)) if self._received else 0

    @classmethod
    def request(cls, number: int) -> None:
        """Ask the run under way to stop, as this signal would."""
        for stop in cls._entered:
            stop._received.setdefault(number, time.monotonic())

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (*_ALWAYS, *(each for each in _IF_FATAL if signal.getsignal(each) == signal.SIG_DFL)):
                self._previous[number] = signal.signal(number, self._handle)
        self._entered.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.remove(self)
        while self._previous:
            number, handler = self._previous.popitem()
            # None stands for a handler set outside Python, which cannot be put back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_first, now = not self._received, time.monotonic()
        first_came = self._received.setdefault(number, now)
        if is_first:
            name = signal.Signals(number).name
            advice = " A second one quits at once." if number in _QUIT_IF_REPEATED else ""
            logger.warning("%s: saving the run, then stopping.%s", name, advice)
        elif number in _QUIT_IF_REPEATED and now - first_came >= SAME_SIGNAL_SECONDS:
            self._quit(number)

    def _quit(self, number: int) -> None:
        if not self._owns_process:
            raise KeyboardInterrupt
        try:
            show_cursor = b"\x1b[?25h\n" if os.isatty(2) else b""  # The progress bar hides it.
            os.write(2, show_cursor + b"interrupted: the run keeps its last checkpoint, if it has one\n")
        finally:
            os._exit(128 + number)
