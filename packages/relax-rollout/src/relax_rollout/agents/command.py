"""An external agent: a program that runs once per episode, and calls the model over OpenAI's chat API."""

import asyncio
import json
import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from relax_core import Episode, EpisodeError, InputError, Limits
from relax_rollout.agents.chat_format import ChatFormat
from relax_rollout.agents.child_server import log_tail
from relax_rollout.agents.content import text_of
from relax_rollout.agents.conversation import Conversation
from relax_rollout.agents.endpoint import Endpoint
from relax_rollout.agents.openai_format import to_openai
from relax_rollout.data.locations import local_path
from relax_rollout.data.row import COLUMNS_KEY
from relax_rollout.limits import MAX_AGENT_OUTPUT_BYTES, too_large
from relax_rollout.rewards.process_group import ProcessGroup, describe_exit

_POLL_SECONDS = 0.02


class _Output(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    reward: float | None = None
    metadata: dict[str, Any] | None = None


class CommandAgent:
    def __init__(self, command: str, folder: str | None, chat: ChatFormat, limits: Limits) -> None:
        self.limits, self._chat = limits, chat
        self._endpoint = Endpoint(chat.tool_error)
        self._folder = local_path(folder or ".")
        if not self._folder.is_dir():
            raise InputError(f"agent_cwd: {self._folder} is not a folder.")
        program, *arguments = shlex.split(command)
        if not (found := shutil.which(self._folder / program if "/" in program else program)):
            raise InputError(f"agent_command: there is no program '{program}' on the PATH or in {self._folder}.")
        self._argv = [str(Path(found).absolute()), *arguments]
        for script in arguments[:1]:
            if script.endswith((".py", ".js", ".sh")) and " " not in script and not (self._folder / script).exists():
                raise InputError(f"agent_command: there is no file '{script}' in {self._folder}. See --agent-cwd.")

    async def play(self, episode: Episode) -> None:
        conversation = Conversation(self._chat, episode)
        with TemporaryDirectory(prefix="relax-agent-", ignore_cleanup_errors=True) as name:
            files = Path(name)
            # Hide the row's columns from the agent, since they hold the label.
            metadata = {key: value for key, value in episode.metadata.items() if key != COLUMNS_KEY}
            given = {"messages": to_openai(conversation.prompt_messages), "metadata": metadata}
            given |= {"tools": list(episode.prompt.tools)} if episode.prompt.tools else {}
            (files / "input.json").write_text(json.dumps(given, default=str))
            asked = text_of(conversation.prompt_messages[-1]["content"]) if episode.prompt.tokens else ""
            (files / "stdin").write_bytes(asked.encode())
            async with self._endpoint.session(conversation) as (url, key):
                status = await self._run(_variables(url, key, files), files)
            # An agent may crash on the error for a reached limit. Its episode is then truncated, not failed.
            if status and not (episode.truncated and episode.branches):
                with (files / "output.log").open("rb") as log:
                    raise EpisodeError(f"agent: it ended with {describe_exit(status)}. {log_tail(log)}")
            if (files / "output.json").exists():
                output = _read_output(files / "output.json")
                episode.reward = output.reward
                episode.metadata |= output.metadata or {}

    async def close(self) -> None:
        await self._endpoint.close()

    async def _run(self, variables: Mapping[str, str], files: Path) -> int:
        with (files / "stdin").open("rb") as prompt, (files / "output.log").open("wb") as log:
            environment = {**os.environ, **variables}
            process = ProcessGroup(self._argv, cwd=self._folder, env=environment, stdin=prompt, stdout=log, stderr=log)
        try:
            while process.alive:
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            status = process.kill()  # This also ends whatever the agent left running.
        return status


def without_proxy() -> dict[str, str]:
    """The variables with which a child reaches the endpoint directly."""
    direct = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
    return {"NO_PROXY": direct, "no_proxy": direct}


def _variables(url: str, key: str, files: Path) -> dict[str, str]:
    return {
        "RELAX_BASE_URL": url,
        "RELAX_SESSION_ID": key,
        "RELAX_INPUT_JSON": str(files / "input.json"),
        "RELAX_OUTPUT_JSON": str(files / "output.json"),
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_BASE": f"{url}/v1",
        "OPENAI_API_KEY": key,
        **without_proxy(),
    }


def _read_output(file: Path) -> _Output:
    if file.stat().st_size > MAX_AGENT_OUTPUT_BYTES:
        raise EpisodeError(too_large("invalid: RELAX_OUTPUT_JSON", MAX_AGENT_OUTPUT_BYTES))
    try:
        return _Output.model_validate_json(file.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        place = " ".join(["RELAX_OUTPUT_JSON", *map(str, first["loc"])])
        raise EpisodeError(f"invalid: {place}: {first['msg']}") from None
