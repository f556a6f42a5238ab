"""The agent settings."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from relax_core import Settings, is_http_url
from relax_rollout.data.locations import BUILTIN, absolute_function, local_path

VERIFIERS_SPLITS = {"train": f"{BUILTIN}verifiers", "heldout": f"{BUILTIN}verifiers/heldout"}
"""Where the tasks of `verifiers_env` are, as prompts."""

_TOOLS = ("agent_tools", "mcp_servers")  # Together these are one kind.
_LIBRARIES = ("openenv_url", "verifiers_env")
_AGENT_KINDS = (*_TOOLS, "agent_env", "custom_generate_function_path", "agent_command", *_LIBRARIES)
# The kinds of agent that use a setting, where not all do.
_USED_BY = {
    "tool_call_parser": (*_TOOLS, "agent_command", *_LIBRARIES),
    "agent_timeout": ("agent_env", "custom_generate_function_path", "agent_command", *_LIBRARIES),
    "tool_timeout": _TOOLS,
    "tool_workers": _TOOLS,
    "agent_cwd": ("agent_command",),
    "use_agentic_rollout": ("agent_command",),
    **dict.fromkeys(("openenv_headers", "openenv_reset", "openenv_observation_keys"), ("openenv_url",)),
    **dict.fromkeys(("verifiers_python", "verifiers_options", "verifiers_eval_options"), ("verifiers_env",)),
}


class McpServer(Settings):
    """A server with tools, at a `url` or started by a `command`."""

    url: str | None = None
    """The address of a server that speaks streamable HTTP."""
    headers: dict[str, str] = Field(default={})
    """HTTP headers for `url`, such as Authorization."""
    command: str | None = None
    """A program that serves over standard input and output. No shell reads it."""
    env: dict[str, str] = Field(default={})
    """Variables for `command`, which inherits only a few, such as PATH and HOME."""
    cwd: str | None = None
    """The folder in which `command` runs. Unset: the working directory."""
    tools: tuple[str, ...] = ()
    """The tools to offer. Unset: all."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return {"url" if re.match(r"\w+://", given) else "command": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError("an MCP server needs either a url or a command.")
        if (self.env or self.cwd) if self.url else self.headers:
            raise ValueError("headers are for an MCP server's url, and env and cwd for its command.")
        if self.command:
            _check_command("its command", self.command)
        elif not _is_url(self.url or ""):
            raise ValueError("an MCP server's url must begin with http:// or https://.")
        return self


class AgentConfig(Settings):
    """Agents"""

    agent_tools: tuple[str, ...] = ()
    """Functions that the model may call, each as package.module.function, file.py:function or builtin:calculator."""
    mcp_servers: str | list[McpServer] | None = None
    """MCP servers whose tools the model may call, beside --agent-tools: a URL, a command, or a list of servers."""
    agent_env: str | None = None
    """An environment with reset() and step(text), as package.module.Class or file.py:Class. One is made an episode."""
    custom_generate_function_path: str | None = None
    """Your own episode, token by token: an async function of (args, sample, sampling_params, model)."""
    agent_command: str | None = None
    """A program to run once an episode, which talks to the model through OpenAI's chat API. No shell reads it."""
    use_agentic_rollout: bool = False
    """Relax's switch for --agent-command, which also works without it."""
    agent_cwd: str | None = None
    """The folder in which --agent-command runs. Unset: the working directory."""
    openenv_url: str | None = None
    """The address of an OpenEnv server, whose environment gives the tasks and the rewards."""
    openenv_headers: dict[str, str] = Field(default={})
    """HTTP headers for that server, such as Authorization."""
    openenv_reset: dict[str, Any] = Field(default={})
    """Arguments for the environment's reset, besides the seed."""
    openenv_observation_keys: tuple[str, ...] = ()
    """The fields of an observation that the model reads. Unset: all but its metadata."""
    verifiers_env: str | None = None
    """A taskset of the verifiers library, as its installed name or file.py. It gives the prompts and the rewards."""
    verifiers_python: str | None = None
    """The Python that has verifiers and the taskset. Unset: this one."""
    verifiers_options: dict[str, Any] = Field(default={})
    """The environment's settings, as in the [env] table of verifiers' configs: {"taskset": {"split": "train"}}."""
    verifiers_eval_options: dict[str, Any] = Field(default={})
    """The taskset's settings that differ for its held-out tasks, such as {"split": "test"}. Unset: a tenth of the
    tasks is held out, up to 200."""
    tool_call_parser: str = "auto"
    """The syntax of a tool call: a family's, such as hermes, qwen3_coder or gpt-oss, or your own as file.py:function.
    auto takes the one that reads the chat template's own calls."""
    max_turns: int = Field(8, gt=0)
    """The most replies in an episode. Together they may have --rollout-max-response-len tokens."""
    rollout_max_context_len: int | None = Field(None, gt=1)
    """The most tokens in a conversation: prompt, replies and observations. For sft and dpo, longer rows are left out.
    Unset: the model's context."""
    agent_timeout: float = Field(300.0, gt=0)
    """Seconds that an episode may take, not counting its waits for the model. Past them its sample fails."""
    agent_concurrency: int | None = Field(None, gt=0)
    """The most episodes of a step under way at once. Unset: 16 programs, 64 of OpenEnv or verifiers, 1024
    environments, otherwise all."""
    tool_timeout: float = Field(30.0, gt=0)
    """Seconds that one tool call may take. Past them the model is told that it failed, or with an MCP server the
    episode fails."""
    tool_workers: int | None = Field(None, gt=0)
    """The most worker processes for tools that are not async, started as needed. Unset: one a core, up to 16.
    Also the most calls at a time to each MCP server. Unset: 16."""

    @property
    def uses_agent(self) -> bool:
        return any(getattr(self, name) for name in _AGENT_KINDS)

    @property
    def has_tools(self) -> bool:
        return bool(self.agent_tools or self.mcp_servers)

    @property
    def mcp_server_list(self) -> list[McpServer]:
        return self.mcp_servers if isinstance(self.mcp_servers, list) else []

    @property
    def agent_takes_turns(self) -> bool:
        """Whether the agent exchanges messages, which the chat template renders."""
        return self.uses_agent and not self.custom_generate_function_path

    @property
    def agent_may_reward(self) -> bool:
        """Whether the agent can score its own episodes, so that the run needs no other reward."""
        return self.uses_agent and not self.has_tools

    @property
    def used_without_an_agent(self) -> tuple[str, ...]:
        """Those of these settings that something else reads too."""
        return ()

    def absolute_paths(self) -> dict[str, Any]:
        """The settings that name files, with their paths made absolute."""
        functions = ("agent_env", "custom_generate_function_path", "tool_call_parser")
        servers = [
            server.model_dump(exclude_defaults=True)
            | ({} if server.url else {"cwd": str(local_path(server.cwd or "."))})
            for server in self.mcp_server_list
        ]
        env, python = self.verifiers_env, self.verifiers_python
        return {
            "mcp_servers": servers or None,
            "verifiers_env": str(local_path(env)) if env and env.endswith(".py") else env,
            "verifiers_python": str(local_path(python)) if python and "/" in python else python,
            **{name: absolute_function(getattr(self, name)) for name in functions},
            "agent_tools": [absolute_function(tool) for tool in self.agent_tools],
            "agent_cwd": str(local_path(self.agent_cwd or ".")) if self.agent_command else None,
        }

    @staticmethod
    def superseded(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> set[str]:
        """The settings that no longer apply once `later` ones choose another kind of agent, or none."""
        if not later.keys() & set(_AGENT_KINDS):
            return set()
        chosen = {name for name in _AGENT_KINDS if later.get(name)}
        kept = {name for name in _AGENT_KINDS if earlier.get(name) and name not in later}
        chosen = chosen | kept.intersection(_TOOLS) if chosen.intersection(_TOOLS) else chosen or kept
        users = {name: (name,) for name in _AGENT_KINDS} | _USED_BY
        return {name for name in AgentConfig.model_fields if chosen.isdisjoint(users.get(name, _AGENT_KINDS))}

    @field_validator("mcp_servers", mode="before")
    @classmethod
    def _one_server_as_a_list(cls, given: Any) -> Any:
        """As a server, its command is under the key in which a stored config looks for secrets."""
        return [given] if given and isinstance(given, str | dict) else given or None

    @model_validator(mode="before")
    @classmethod
    def _not_variables(cls, given: Any) -> Any:
        """A field's own validator would quote the value, which may be a secret."""
        value = given.get("agent_env") if isinstance(given, dict) else None
        first = value[0] if value and isinstance(value, list) else value
        if isinstance(first, str) and re.match(r"\w+=", first):
            raise ValueError(
                "agent_env names an environment class, and not Relax's KEY=VALUE variables. Export those instead: "
                "--agent-command inherits them."
            )
        return given

    @model_validator(mode="after")
    def _check_agent(self) -> Self:
        chosen = [name for name in _AGENT_KINDS if getattr(self, name)]
        if len(chosen) > 1 and chosen[-1] not in _TOOLS:
            raise ValueError(f"{chosen[0]} and {chosen[-1]} each define the agent. Set one of them.")
        for name in AgentConfig.changed_in(self):
            users = _USED_BY.get(name, _AGENT_KINDS)
            if name not in (*_AGENT_KINDS, *self.used_without_an_agent) and not set(chosen) & set(users):
                raise ValueError(f"{name} has no effect without {' or '.join(users)}.")
        if self.agent_command:
            _check_command("agent_command", self.agent_command)
        if self.openenv_url and not _is_url(self.openenv_url):
            raise ValueError("openenv_url must begin with http:// or https://, as in http://127.0.0.1:8000.")
        return self


def _is_url(url: str) -> bool:
    return "${" in url or is_http_url(url)  # A variable that is not set gets its own message.


def _check_command(name: str, command: str) -> None:
    try:
        if not shlex.split(command):
            raise ValueError("it is blank")
    except ValueError as error:
        raise ValueError(f"{name} cannot be split into words: {str(error).lower()}.") from None
