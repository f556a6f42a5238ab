"""The model plays the environment of an OpenEnv server, in a session of its own for each episode."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from relax_core import Episode, EpisodeError, InputError, Limits, Message, Prompt, run_now, seed_of, suggest
from relax_rollout.agents.chat_format import ChatFormat
from relax_rollout.agents.config import AgentConfig
from relax_rollout.agents.content import text_of
from relax_rollout.agents.conversation import Conversation, Reply
from relax_rollout.agents.custom import checked_reward, scoring_faults
from relax_rollout.agents.environment import with_first_observation
from relax_rollout.agents.mcp_results import tool_schema
from relax_rollout.agents.openenv_client import NoAnswerError, OpenEnvClient, ServerError, Session, capacity_in
from relax_rollout.agents.openenv_format import ActionFormat, observation_text, tool_result

logger = logging.getLogger(__name__)

_SEEDS = 2**31  # NumPy's legacy generators refuse larger ones.


class OpenEnvAgent:
    """Building one asks the server for its schemas, tools and capacity.

    `has_reward` says whether the run has a reward of its own for a prompt.
    """

    def __init__(
        self, config: AgentConfig, chat: ChatFormat, limits: Limits, has_reward: Callable[[Prompt], bool]
    ) -> None:
        self._config, self._chat, self._has_reward = config, chat, has_reward
        self._tools: list[dict[str, Any]] = []
        self._client: OpenEnvClient | None = None
        sessions = run_now(self._inspect(limits.concurrency or 1))
        # A session times its own requests, so that waiting for a free one does not count.
        self.limits = replace(limits, concurrency=sessions, seconds=None)
        self._slots = asyncio.Semaphore(sessions)  # Steps and evaluations that overlap share them.

    async def play(self, episode: Episode) -> None:
        self._client = self._client or self._new_client()
        done = False
        try:
            async with self._slots, self._client.episode() as session:
                with scoring_faults(episode):
                    done = await self._run_episode(session, episode)
        finally:
            # Leaving out the episodes that never reach the end would spare the model the cost of stalling.
            if episode.reward is None and not done and not self._has_reward(episode.prompt):
                episode.reward = 0.0

    async def close(self) -> None:
        if client := self._client:
            self._client, self._slots = None, asyncio.Semaphore(self.limits.concurrency or 1)
            await client.close()

    async def _run_episode(self, session: Session, episode: Episode) -> bool:
        """Returns whether the environment ended it."""
        conversation = Conversation(self._chat, episode)
        seed = episode.metadata.get("seed", seed_of(episode.prompt.id) % _SEEDS)
        options = {"seed": seed, **self._config.openenv_reset, **(episode.metadata.get("reset") or {})}
        task = self._observed(await session.request("reset", options))
        if not (task or episode.prompt.tokens):
            raise EpisodeError("invalid: reset gave no observation, and there is no prompt. Set --prompt-data")
        first = "\n\n".join(filter(None, [task, None if self._tools else self._actions.instruction]))
        observed: list[Message] = [{"role": "user", "content": first}] if first else []
        messages = with_first_observation(conversation.prompt_messages, observed)
        answer = self._call_tools if self._tools else self._act
        while True:
            reply = await conversation.reply(messages, self._tools)
            observed, done = await answer(session, reply, episode)
            if done or not observed:
                return done
            messages += [reply.message, *observed]

    async def _act(self, session: Session, reply: Reply, episode: Episode) -> tuple[list[Message], bool]:
        try:
            action = self._actions.read(text_of(reply.message["content"]))
        except ValueError as error:
            return [{"role": "user", "content": f"Error: {error}"}], False
        try:
            result = await _step(session, action, episode)
        except ServerError as error:
            if not (fault := self._actions.fault_in(action, error.data)):
                raise
            return [{"role": "user", "content": f"Error: {fault}"}], False
        return [{"role": "user", "content": self._observed(result)}], bool(result.get("done"))

    async def _call_tools(self, session: Session, reply: Reply, episode: Episode) -> tuple[list[Message], bool]:
        if reply.parse_error:
            return [{"role": "tool", "content": f"Error: {reply.parse_error}"}], False
        observed: list[Message] = []
        for call in reply.message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            result = await _step(session, {"type": "call_tool", "tool_name": name, "arguments": arguments}, episode)
            match result["observation"].get("error"):
                case {"error_type": "transport_error" | "timeout", "message": reason}:
                    raise EpisodeError(f"tool: {name} gave no result: {reason}")
            content, failed = tool_result(result["observation"], images=self._chat.reads_images)
            episode.counts["tool_errors"] += failed
            observed.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": content})
            if result.get("done"):
                return observed, True
        return observed, False

    def _observed(self, result: Mapping[str, Any]) -> str:
        return observation_text(result["observation"], self._config.openenv_observation_keys)

    def _new_client(self) -> OpenEnvClient:
        return OpenEnvClient(self._config.openenv_url or "", self._config.openenv_headers, self._config.agent_timeout)

    async def _inspect(self, wanted: int) -> int:
        """Returns how many sessions to hold at once. That is as many as it could open, as others may hold some."""
        client = self._new_client()
        opened: list[Session | BaseException] = []
        try:
            schema = await client.get("schema")
            if not (isinstance(schema, dict) and "action" in schema):
                raise NoAnswerError("/schema has no action")
            self._actions = ActionFormat(schema["action"])
            opened = await asyncio.gather(*(client.open() for _ in range(wanted)), return_exceptions=True)
            sessions = [each for each in opened if isinstance(each, Session)]
            errors = [each for each in opened if isinstance(each, BaseException)]
            if fatal := [error for error in errors if not (sessions and capacity_in(error))]:
                raise fatal[0]
            await self._try_out(sessions[0], schema, client.name)
            if len(sessions) < (allowed := min([wanted, *filter(None, map(capacity_in, errors))])):
                logger.warning(
                    "The %s has only %d of %d sessions free, so the run plays that many episodes at a time.",
                    *(client.name, len(sessions), allowed),
                )
            return len(sessions)
        except NoAnswerError as error:
            raise InputError(f"openenv_url: the {client.name} does not answer: {error}. Start it first.") from None
        except ServerError as error:
            raise InputError(f"openenv_url: the {client.name} gives no session: {error.data.get('message')}") from None
        finally:
            await asyncio.gather(*(each.close() for each in opened if isinstance(each, Session)))
            await client.close()

    async def _try_out(self, session: Session, schema: Mapping[str, Any], name: str) -> None:
        fields = {"metadata", *schema.get("observation", {}).get("properties", {})}
        try:
            resets = [await session.request("reset", {"seed": 0, **self._config.openenv_reset}) for _ in range(2)]
        except ServerError as error:  # The rows may give it arguments that it needs.
            logger.warning("The %s could not reset with a seed alone: %s", name, error.data.get("message"))
        else:
            fields |= resets[0]["observation"].keys()
            if self._observed(resets[0]) != self._observed(resets[1]):
                logger.warning(
                    "The %s gave two observations for one seed, so the episodes of a group may play different tasks "
                    "and their rewards may not be comparable.",
                    name,
                )
        if unknown := [key for key in self._config.openenv_observation_keys if key not in fields]:
            raise InputError(f"openenv_observation_keys: there is no '{unknown[0]}'. {suggest(unknown[0], fields)}")
        if self._actions.may_call_tools:
            try:
                tools = (await session.request("step", {"type": "list_tools"}))["observation"].get("tools") or ()
            except ServerError:
                tools = ()
            self._tools = [tool_schema(tool["name"], tool["description"], tool["input_schema"]) for tool in tools]
        if self._tools and self._chat.tool_error:
            raise InputError(self._chat.tool_error)


async def _step(session: Session, action: Mapping[str, Any], episode: Episode) -> dict[str, Any]:
    result = await session.request("step", action)
    if (reward := result.get("reward")) is not None:
        episode.reward = (episode.reward or 0.0) + checked_reward(reward, "the server")
    return result
