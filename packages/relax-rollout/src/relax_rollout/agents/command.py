"""An outside agent: one process an episode, which reaches the model through the endpoint."""

import asyncio
import json
import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from relax_core import Episode, EpisodeError, InputError, Limits
from relax_rollout.agents.chat_format import ChatFormat
from relax_rollout.agents.content import text_of
from relax_rollout.agents.conversation import Conversation
from relax_rollout.agents.openai_format import to_openai
from relax_rollout.data.locations import local_path
from relax_rollout.data.row import COLUMNS_KEY
from relax_rollout.limits import MAX_AGENT_OUTPUT_BYTES, MIB
from relax_rollout.rewards.process import WATCHDOG

_POLL_SECONDS = 0.02
_SHOWN_BYTES = 600


class _Output(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    reward: float | None = None
    metadata: dict[str, Any] | None = None


class CommandAgent:
    def __init__(self, command: str, folder: str | None, chat: ChatFormat, limits: Limits) -> None:
        if find_spec("aiohttp") is None:
            raise InputError("agent_command needs aiohttp. Install the extra with `uv sync --extra agents`.")
        from relax_rollout.agents.endpoint import Endpoint

        self.limits, self._chat = limits, chat
        self._endpoint = Endpoint(chat.tool_problem)
        self._folder = local_path(folder or ".")
        if not self._folder.is_dir():
            raise InputError(f"agent_cwd: {self._folder} is not a folder.")
        program, *arguments = shlex.split(command)
        if not (found := shutil.which(self._folder / program if "/" in program else program)):
            raise InputError(f"agent_command: there is no program '{program}' on the PATH or in {self._folder}.")
        self._words = [str(Path(found).absolute()), *arguments]
        for script in arguments[:1]:
            if script.endswith((".py", ".js", ".sh")) and " " not in script and not (self._folder / script).exists():
                raise InputError(f"agent_command: there is no file '{script}' in {self._folder}. See --agent-cwd.")

    async def play(self, episode: Episode) -> None:
        conversation = Conversation(self._chat, episode)
        with TemporaryDirectory(prefix="relax-agent-", ignore_cleanup_errors=True) as name:
            files = Path(name)
            # The row's columns hold the label.
            metadata = {key: value for key, value in episode.metadata.items() if key != COLUMNS_KEY}
            given = {"messages": to_openai(conversation.opening), "metadata": metadata}
            given |= {"tools": list(episode.prompt.tools)} if episode.prompt.tools else {}
            (files / "input.json").write_text(json.dumps(given, default=str))
            asked = text_of(conversation.opening[-1]["content"]) if episode.prompt.tokens else ""
            (files / "stdin").write_bytes(asked.encode())
            async with self._endpoint.session(conversation) as (url, key):
                status = await self._run(_variables(url, key, files), files)
            # An agent that is told of a limit may well crash on that, and its episode is only truncated.
            if status and not (episode.truncated and episode.branches):
                cause = f"signal {-status}" if status < 0 else f"exit code {status}"
                raise EpisodeError(f"agent: it ended with {cause}. {_last_words(files / 'output.log')}")
            if (files / "output.json").exists():
                output = _read_output(files / "output.json")
                episode.reward = output.reward
                episode.metadata |= output.metadata or {}

    async def close(self) -> None:
        await self._endpoint.close()

    async def _run(self, variables: Mapping[str, str], files: Path) -> int:
        """The watchdog leads a process group, and ends it with all that the agent started if this process dies."""
        process = None
        with subprocess.Popen(["/bin/sh", "-c", WATCHDOG], stdin=subprocess.PIPE, process_group=0) as watchdog:
            try:
                with (files / "stdin").open("rb") as prompt, (files / "output.log").open("wb") as log:
                    process = subprocess.Popen(
                        self._words,
                        cwd=self._folder,
                        env={**os.environ, **variables},
                        stdin=prompt,
                        stdout=log,
                        stderr=log,
                        process_group=watchdog.pid,
                    )
                while (status := process.poll()) is None:
                    await asyncio.sleep(_POLL_SECONDS)
                return status
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(watchdog.pid, signal.SIGKILL)
                if process:
                    process.kill()
                    process.wait()


def _variables(url: str, key: str, files: Path) -> dict[str, str]:
    direct = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
    return {
        "RELAX_BASE_URL": url,
        "RELAX_SESSION_ID": key,
        "RELAX_INPUT_JSON": str(files / "input.json"),
        "RELAX_OUTPUT_JSON": str(files / "output.json"),
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_BASE": f"{url}/v1",
        "OPENAI_API_KEY": key,
        "NO_PROXY": direct,
        "no_proxy": direct,
    }


def _read_output(file: Path) -> _Output:
    if file.stat().st_size > MAX_AGENT_OUTPUT_BYTES:
        most = MAX_AGENT_OUTPUT_BYTES // MIB
        raise EpisodeError(f"invalid: RELAX_OUTPUT_JSON is larger than the limit of {most} MiB")
    try:
        return _Output.model_validate_json(file.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        place = " ".join(["RELAX_OUTPUT_JSON", *map(str, first["loc"])])
        raise EpisodeError(f"invalid: {place}: {first['msg']}") from None


def _last_words(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _SHOWN_BYTES))
        text = " ".join(file.read().decode(errors="replace").split())
    return f"Its last output: {text}" if text else "It printed nothing."
