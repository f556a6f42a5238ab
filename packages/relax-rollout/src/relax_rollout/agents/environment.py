"""The model talks to the user's environment, which has `reset` and `step`."""

import asyncio
import inspect
import reprlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

from relax_core import Episode, EpisodeError, InputError, Limits, Message, import_function
from relax_rollout.agents.chat_format import ChatFormat
from relax_rollout.agents.content import as_message
from relax_rollout.agents.conversation import Conversation
from relax_rollout.agents.custom import as_episode_error, checked_reward, scoring_faults
from relax_rollout.chat.fallbacks import parts_of
from relax_rollout.rewards.signature import is_async, takes_args


class EnvironmentAgent:
    def __init__(self, path: str, chat: ChatFormat, limits: Limits, args: object) -> None:
        self.limits, self._chat = limits, chat
        self._class = kind = import_function(path)
        if missing := [name for name in ("reset", "step") if not callable(getattr(kind, name, None))]:
            raise InputError(
                f"agent_env: {path} has no method {missing[0]}(). It must be a class with reset and step."
            )
        self._takes_sample = bool(inspect.signature(kind).parameters)
        self._takes_seed = "seed" in inspect.signature(kind.reset).parameters
        self._leading = (args,) if self._takes_sample and takes_args(kind, "sample") else ()

    async def play(self, episode: Episode) -> None:
        environment = _Instance(blocking=not is_async(self._class.step))
        try:
            sample = (episode.blank_sample(),) if self._takes_sample else ()
            await environment.make(partial(self._class, *self._leading, *sample))
            with scoring_faults(episode):
                await self._run_episode(environment, episode)
        finally:
            await environment.close()

    async def close(self) -> None:
        """Each episode has closed its own environment."""

    async def _run_episode(self, environment: "_Instance", episode: Episode) -> None:
        conversation = Conversation(self._chat, episode)
        # With no prompt, only the seed can give the episodes of a group the same task.
        seeded = self._takes_seed and not episode.prompt.tokens
        first = await environment.call("reset", **({"seed": episode.metadata["seed"]} if seeded else {}))
        if isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], Mapping):
            first = first[0]
        observed = await environment.messages(first)
        if not (observed or episode.prompt.tokens):
            raise EpisodeError("invalid: reset() gave no observation, and there is no prompt. Set --prompt-data")
        messages = with_first_observation(conversation.prompt_messages, observed)
        while True:
            reply = await conversation.reply(messages, episode.prompt.tools)
            messages.append(reply.message)
            observation, done = _apply_step(await environment.call("step", reply.text), episode)
            if done:
                return
            if not (observed := await environment.messages(observation)):
                raise EpisodeError("invalid: step() gave no observation, and did not end the episode")
            messages += observed


class _Instance:
    """One episode's environment. All calls of a blocking one run in order on a thread of its own."""

    def __init__(self, *, blocking: bool) -> None:
        self._blocking, self._busy = blocking, False
        self._environment: Any = None
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        if blocking:  # An executor's thread would be waited for when the process exits, even if it hangs.
            Thread(target=self._serve, name="environment", daemon=True).start()

    async def make(self, factory: Callable[[], Any]) -> None:
        await self._run(lambda: setattr(self, "_environment", factory()))

    async def call(self, method: str, *args: object, **named: object) -> Any:
        return await self._run(partial(getattr(self._environment, method), *args, **named))

    async def messages(self, observation: Any) -> list[Message]:
        if observation is None:
            return []
        if hasattr(self._environment, "format_observation"):
            observation = await self.call("format_observation", observation)
        items = observation if isinstance(observation, list) and observation else [observation]
        if not all(map(_is_message, items)):
            items = [{"role": "user", "content": observation}]
        return list(map(as_message, items))

    async def close(self) -> None:
        def close() -> Any:
            return getattr(self._environment, "close", lambda: None)()

        try:
            if self._blocking and self._busy:  # The call under way may never return, so do not wait for it.
                self._calls.put((Future(), close))
            else:
                await self._run(close)
        finally:
            self._calls.put(None)

    async def _run(self, function: Callable[[], Any]) -> Any:
        self._busy = True
        try:
            with as_episode_error():
                if self._blocking:
                    self._calls.put((future := Future[Any](), function))
                result = await asyncio.wrap_future(future) if self._blocking else function()
                result = await result if inspect.isawaitable(result) else result
        except EpisodeError:
            self._busy = False
            raise
        self._busy = False
        return result

    def _serve(self) -> None:
        for future, function in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    with as_episode_error():
                        future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)


def _is_message(item: object) -> bool:
    return isinstance(item, Mapping) and "role" in item and ("content" in item or "tool_calls" in item)


def with_first_observation(prompt: list[Message], observed: list[Message]) -> list[Message]:
    """Merge the first observation into the prompt's user message, as many templates refuse two in a row."""
    if not (observed and prompt and prompt[-1]["role"] == observed[0]["role"] == "user"):
        return prompt + observed
    asked, seen = prompt[-1]["content"], observed[0]["content"]
    both_text = isinstance(asked, str) and isinstance(seen, str)
    content = f"{asked}\n\n{seen}" if both_text else [*parts_of(asked), *parts_of("\n\n"), *parts_of(seen)]
    return [*prompt[:-1], {"role": "user", "content": content}, *observed[1:]]


def _apply_step(result: object, episode: Episode) -> tuple[Any, bool]:
    """Record a result of step() in Relax's or Gymnasium's form. Returns the observation, and whether it is done."""
    match result:
        case (observation, done, Mapping() as info):
            reward, truncated = info.get("reward"), False
        case (observation, reward, done, truncated, Mapping() as info):
            pass
        case _:
            raise EpisodeError(
                f"invalid: step() returned {reprlib.repr(result)}, not (observation, done, info) or "
                "(observation, reward, terminated, truncated, info)"
            )
    if reward is not None:
        episode.reward = (episode.reward or 0.0) + checked_reward(reward, "step()")
    episode.metadata |= {key: value for key, value in info.items() if key != "reward"}
    episode.truncated = bool(truncated and not done)
    return observation, bool(done or truncated)
