"""The agent settings."""

import shlex
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from relax_core import Settings
from relax_rollout.data.locations import absolute_function, local_path

_AGENT_KINDS = ("agent_tools", "agent_env", "custom_generate_function_path", "agent_command")
# The kinds of agent that use a setting, where not all do.
_USED_BY = {
    "tool_call_parser": ("agent_tools", "agent_command"),
    "agent_timeout": ("agent_env", "custom_generate_function_path", "agent_command"),
    "tool_timeout": ("agent_tools",),
    "tool_workers": ("agent_tools",),
    "agent_cwd": ("agent_command",),
    "use_agentic_rollout": ("agent_command",),
}


class AgentConfig(Settings):
    """Agents"""

    agent_tools: tuple[str, ...] = ()
    """Functions that the model may call, each as package.module.function, file.py:function or builtin:calculator."""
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
    """The most episodes of a step under way at once. Unset: 16 programs, 1024 environments, otherwise all."""
    tool_timeout: float = Field(30.0, gt=0)
    """Seconds that one tool call may take. Past them the model is told that it failed."""
    tool_workers: int | None = Field(None, gt=0)
    """The most worker processes for tools that are not async, started as needed. Unset: one a core, up to 16."""

    @property
    def uses_agent(self) -> bool:
        return any(getattr(self, name) for name in _AGENT_KINDS)

    @property
    def agent_takes_turns(self) -> bool:
        """Whether the agent exchanges messages, which the chat template renders."""
        return self.uses_agent and not self.custom_generate_function_path

    @property
    def agent_may_reward(self) -> bool:
        """Whether the agent can score its own episodes, so that the run needs no other reward."""
        return self.uses_agent and not self.agent_tools

    @property
    def used_without_an_agent(self) -> tuple[str, ...]:
        """Those of these settings that something else reads too."""
        return ()

    def absolute_paths(self) -> dict[str, Any]:
        """The settings that name files, with their paths made absolute."""
        functions = ("agent_env", "custom_generate_function_path", "tool_call_parser")
        return {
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
        chosen = chosen or {name for name in _AGENT_KINDS if earlier.get(name) and name not in later}
        users = {name: (name,) for name in _AGENT_KINDS} | _USED_BY
        return {name for name in AgentConfig.model_fields if chosen.isdisjoint(users.get(name, _AGENT_KINDS))}

    @model_validator(mode="after")
    def _check_agent(self) -> Self:
        chosen = [name for name in _AGENT_KINDS if getattr(self, name)]
        if len(chosen) > 1:
            raise ValueError(f"{chosen[0]} and {chosen[1]} each define the agent. Set one of them.")
        for name in AgentConfig.changed_in(self):
            users = _USED_BY.get(name, _AGENT_KINDS)
            if name not in (*_AGENT_KINDS, *self.used_without_an_agent) and not set(chosen) & set(users):
                raise ValueError(f"{name} has no effect without {' or '.join(users)}.")
        try:
            if self.agent_command and not shlex.split(self.agent_command):
                raise ValueError("it is blank")
        except ValueError as error:
            raise ValueError(f"agent_command cannot be split into words: {str(error).lower()}.") from None
        return self
