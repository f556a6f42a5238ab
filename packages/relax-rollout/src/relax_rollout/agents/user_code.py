"""Call the user's code so that an exception or a hang fails only one episode."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread
from typing import Any

from relax_core import EpisodeError
from relax_core import LimitReachedError as LimitReachedError
from relax_rollout.rewards.outcome import Failure, read_result


@contextmanager
def as_episode_error() -> Iterator[None]:
    """An exception becomes the episode's error, with the user's file and line."""
    try:
        yield
    except (EpisodeError, LimitReachedError):
        raise
    except (Exception, SystemExit) as error:
        raise EpisodeError(str(Failure.from_exception(error))) from error


def checked_reward(value: object, source: str) -> float:
    reward = read_result(value, source, None)
    if isinstance(reward, Failure):
        raise EpisodeError(str(reward))
    return reward


class DaemonThread:
    """Runs blocking calls in order. Unlike an executor's, its thread is not waited for when the process exits."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        Thread(target=self._serve, name="environment", daemon=True).start()

    async def run(self, function: Callable[[], Any]) -> Any:
        self._calls.put((result := Future[Any](), function))
        return await asyncio.wrap_future(result)

    def end(self, last: Callable[[], Any] | None = None) -> None:
        """Stop after the calls so far and `last`, without waiting for them."""
        if last:
            self._calls.put((Future(), last))
        self._calls.put(None)

    def _serve(self) -> None:
        for result, function in iter(self._calls.get, None):
            if result.set_running_or_notify_cancel():
                try:
                    with as_episode_error():
                        result.set_result(function())
                except BaseException as error:
                    result.set_exception(error)
