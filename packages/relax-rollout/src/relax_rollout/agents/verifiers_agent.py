"""A `verifiers` environment: its tasks are the prompts, its harness calls our endpoint, and its rewards score."""

import asyncio
import json
import logging
import os
import secrets
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from relax_core import AgentLostError, Episode, EpisodeError, InputError, Limits, run_now
from relax_rollout.agents.chat_format import ChatFormat
from relax_rollout.agents.child_server import ChildServer
from relax_rollout.agents.command import without_proxy
from relax_rollout.agents.config import VERIFIERS_SPLITS, AgentConfig
from relax_rollout.agents.conversation import Conversation
from relax_rollout.agents.custom import checked_reward
from relax_rollout.agents.endpoint import Endpoint
from relax_rollout.data.locations import local_path
from relax_rollout.rewards.outcome import with_extras

logger = logging.getLogger(__name__)

_Json = dict[str, Any]

_TASK_KEY = "verifiers_task"
_LIST_SECONDS = 600.0  # It may have data to download.
_STOP_SECONDS = 10.0  # It may have containers to remove.


class Taskset:
    """Building one lists the environment's tasks, in a process that then ends."""

    def __init__(self, config: AgentConfig) -> None:
        self.config = config
        self.tasks: dict[str, _Json] = {}
        """By the key that a row's metadata has. They hold the answers, and so stay out of the samples."""
        self.rows: dict[str, list[_Json]] = {location: [] for location in VERIFIERS_SPLITS.values()}
        run_now(self._list())

    async def start_worker(self, **settings: Any) -> ChildServer:
        config, variables = self.config, {**os.environ, **without_proxy()}
        name = config.verifiers_env or ""
        if not (python := shutil.which(os.path.expanduser(config.verifiers_python or sys.executable))):  # noqa: PTH111
            raise InputError(f"verifiers_python: there is no program '{config.verifiers_python}'.")
        if name.endswith(".py"):
            if not (file := local_path(name)).is_file():
                raise InputError(f"verifiers_env: there is no file {file}.")
            # The environment's tool servers import it by name too.
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(file.parent), variables.get("PYTHONPATH")]))
            name = file.stem
        worker = await ChildServer.start(
            [python, "-P", str(Path(__file__).with_name("verifiers_worker.py"))], variables
        )
        options = {"options": config.verifiers_options, "eval_options": config.verifiers_eval_options}
        worker.send(json.dumps({"name": name, **options, **settings}))
        return worker

    async def _list(self) -> None:
        name, seconds = self.config.verifiers_env, max(_LIST_SECONDS, self.config.agent_timeout)
        worker = await self.start_worker()
        logger.info("Loading the tasks of %s.", name)
        try:
            while "split" in (message := json.loads(await asyncio.wait_for(worker.receive(), seconds) or "{}")):
                key = f"{message['split']}/{message['key']}"
                self.tasks[key] = message["data"]
                # The harness writes the real messages. This prompt is for the report and the check of lengths.
                system, text = message["data"]["system_prompt"], message["text"].strip() or f"Task {message['key']}"
                messages = [{"role": "system", "content": system}] if system else []
                row = {"input": [*messages, {"role": "user", "content": text}], "metadata": {_TASK_KEY: key}}
                self.rows[VERIFIERS_SPLITS[message["split"]]].append(row)
        except TimeoutError:
            raise InputError(
                f"verifiers_env: {name} listed no tasks in {seconds:g} s, and was stopped. If it is only slow, raise "
                f"--agent-timeout. {await worker.stop(0)}"
            ) from None
        finally:
            ending = await worker.stop(_STOP_SECONDS)
        if not message.get("done"):
            raise InputError(f"verifiers_env: {name} did not load. {message.get('failure', ending)}")
        if overlap := message["overlap"]:
            logger.warning("%s: %d training tasks are also held out, and so are not trained on.", name, overlap)


class VerifiersAgent:
    """One process plays every episode. It starts with the first."""

    def __init__(self, taskset: Taskset, chat: ChatFormat, limits: Limits) -> None:
        self.limits, self._taskset, self._chat = limits, taskset, chat
        self._shared_key = secrets.token_hex(24)
        self._endpoint = Endpoint(chat.tool_error, self._shared_key)
        self._results: dict[str, asyncio.Future[_Json]] = {}
        self._running: tuple[asyncio.Task[ChildServer], asyncio.Task[str]] | None = None
        """The process, and the task that reads from it until it is lost and then says why."""

    async def play(self, episode: Episode) -> None:
        if self._running is None:
            starting = asyncio.create_task(self._taskset.start_worker(shared_key=self._shared_key))
            self._running = starting, asyncio.create_task(self._read(starting))
        worker, reading = await asyncio.shield(self._running[0]), self._running[1]
        task = episode.metadata[_TASK_KEY]
        async with self._endpoint.session(Conversation(self._chat, episode)) as (url, key):
            answer = self._results[key] = asyncio.get_running_loop().create_future()
            request = {"key": key, "url": f"{url}/v1", "held_out": task.startswith("heldout/")}
            worker.send(json.dumps(request | {"data": self._taskset.tasks[task]}))
            try:
                either: list[asyncio.Future[Any]] = [answer, reading]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            finally:
                del self._results[key]
                if not answer.done():
                    worker.send(json.dumps({"key": key}))  # Cancels it.
        if not answer.done():
            raise AgentLostError(f"The process of {self._taskset.config.verifiers_env}", reading.result())
        _record(answer.result(), episode)

    async def close(self) -> None:
        if running := self._running:
            self._running = None
            running[1].cancel()
            await (await running[0]).stop(_STOP_SECONDS)
        await self._endpoint.close()

    async def _read(self, starting: asyncio.Task[ChildServer]) -> str:
        worker, seconds = await asyncio.shield(starting), None  # Its imports may take longer than an episode.
        while True:
            try:
                line = await asyncio.wait_for(worker.receive(), seconds)
            except TimeoutError:
                return f"it was blocked for {seconds:g} s, half of --agent-timeout. {await worker.stop(0)}"
            if not line or "failure" in (message := json.loads(line)):
                ending = await worker.stop(_STOP_SECONDS)
                return str(message["failure"]) if line else ending
            seconds = self._taskset.config.agent_timeout / 2  # Before its episodes time out, and count as failed.
            if answer := self._results.get(message.get("key")):
                answer.set_result(message)


def _record(result: Mapping[str, Any], episode: Episode) -> None:
    if "error" in result:
        raise EpisodeError(f"verifiers: {' '.join(result['error'].split())[-600:]}")
    episode.truncated |= result["truncated"]
    if result["reward"] is not None:
        episode.reward = with_extras(checked_reward(result["reward"], "the environment"), result["metrics"])
        episode.reward_parts = result["parts"]
