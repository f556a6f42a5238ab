"""The agent loop: from a prompt to a trajectory of several turns."""

import asyncio
from functools import partial
from typing import Any

from relax_core.components import Agent
from relax_core.episode import Episode, EpisodeError, LimitReachedError
from relax_core.errors import AgentLostError, InputError
from relax_core.roles.turn_batcher import TurnBatcher
from relax_core.sample import Prompt, Sample, Status
from relax_core.seams.engine import Engine, Generation, Request

_SHORTEST_WAIT_SECONDS = 0.05
_CLEAN_UP_SECONDS = 10.0


class AgentLoop:
    """Plays the episodes of one launch, in the Rollout's process.

    What goes wrong in the agent fails its own trajectory, unless it is an `AgentLostError`. So does a request that
    the engine refuses. What else the engine raises is raised here, even if the agent has caught it.
    """

    def __init__(self, agent: Agent, engine: Engine, *, evaluation: bool = False) -> None:
        self._agent, self._engine, self._evaluation = agent, engine, evaluation
        self._turns = TurnBatcher(agent.limits.concurrency, agent.limits.lockstep)

    def start(self, prompt: Prompt, request: Request, group_id: int, trajectory_id: int) -> asyncio.Task[list[Sample]]:
        """The task gives the trajectory's branches, the one to score last. `request` is the pattern for its turns."""
        fault: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        episode = Episode(
            prompt,
            request,
            self._agent.limits,
            partial(self._send, request.id, fault),
            group_id=group_id,
            trajectory_id=trajectory_id,
            evaluation=self._evaluation,
        )
        task = asyncio.create_task(self._supervise(episode, self._turns.join(request.id), fault))
        task.add_done_callback(lambda _: self._turns.leave(request.id))
        return task

    async def _supervise(
        self, episode: Episode, admitted: asyncio.Event, fault: asyncio.Future[Exception]
    ) -> list[Sample]:
        await admitted.wait()
        seconds, began = self._agent.limits.seconds, episode.clock()
        playing = asyncio.create_task(self._play(episode))
        either: list[asyncio.Future[Any]] = [playing, fault]
        try:
            while not (playing.done() or fault.done()):
                left = seconds and seconds - (episode.clock() - began)
                if left is not None and left <= 0:
                    return episode.samples(f"timeout: the episode took more than {seconds:g} s (--agent-timeout)")
                timeout = left and max(left, _SHORTEST_WAIT_SECONDS)
                await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            if playing.cancel():
                await asyncio.wait([playing], timeout=_CLEAN_UP_SECONDS)
        if fault.done():
            if not isinstance(fault.result(), EpisodeError):
                raise fault.result()
            return episode.samples(str(fault.result()))
        error = "cancelled: the agent raised CancelledError" if playing.cancelled() else playing.result()
        return episode.samples(error)

    async def _play(self, episode: Episode) -> str | None:
        """The error, if there is one."""
        try:
            await self._agent.play(episode)
        except LimitReachedError as limit:
            return None if episode.branches else f"too long: {limit}"
        except EpisodeError as error:
            return str(error)
        except AgentLostError:
            raise
        except (Exception, SystemExit) as error:
            return f"{type(error).__name__}: {error}"
        return None if episode.branches else "no turn: the agent ended without a reply from the model"

    async def _send(self, name: str, fault: asyncio.Future[Exception], request: Request) -> Generation:
        try:
            async with self._turns.turn(name):
                reply = await self._engine.generate(request)
            if reply.status in (Status.FAILED, Status.ABORTED):
                raise EpisodeError(f"generation: the engine failed request {request.id}")
        except Exception as error:
            if not fault.done():
                # The engine refused this one request, and goes on with the others.
                fault.set_result(EpisodeError(f"generation: {error}") if isinstance(error, InputError) else error)
            raise
        return reply
