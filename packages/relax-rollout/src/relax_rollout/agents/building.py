"""Build the agent that the settings describe."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from relax_core import Agent, InputError, Limits, Prompt
from relax_rollout.agents.chat_format import ChatFormat
from relax_rollout.agents.config import AgentConfig
from relax_rollout.agents.custom import CustomAgent
from relax_rollout.agents.environment import EnvironmentAgent
from relax_rollout.agents.tool_agent import ToolAgent
from relax_rollout.agents.toolbox import Toolbox
from relax_rollout.chat.fallbacks import parts_of
from relax_rollout.chat.template import Tokenizer
from relax_rollout.data.loading import Data

if TYPE_CHECKING:
    from relax_rollout.agents.verifiers_agent import Taskset

_DEFAULT_PROCESSES = 16
_DEFAULT_SESSIONS = 64
_DEFAULT_ENVIRONMENTS = 1024  # Each may have a thread.


def build_agent(
    config: AgentConfig,
    *,
    toolbox: Toolbox,
    data: Data,
    tokenizer: Tokenizer,
    stop_token_ids: Collection[int],
    context_length: int,
    args: object = None,
    lockstep: bool = False,
    taskset: "Taskset | None" = None,
    has_reward: Callable[[Prompt], bool] = lambda prompt: False,
) -> Agent:
    """The agent that the config asks for, checked and with nothing started.

    `args` is the first argument of the user's code. For `lockstep`, see `Limits`. `taskset` is that of
    `verifiers_env`, and `has_reward` says whether the run has a reward for a prompt.
    """
    if (config.rollout_max_context_len or 0) > context_length:
        raise InputError(
            f"rollout_max_context_len ({config.rollout_max_context_len}) is more than the model's context "
            f"({context_length})."
        )
    limits = Limits(
        turns=config.max_turns,
        context_length=config.rollout_max_context_len or context_length,
        seconds=config.agent_timeout,
        concurrency=config.agent_concurrency,
        lockstep=lockstep,
    )
    parser = None if config.agent_env or config.custom_generate_function_path else config.tool_call_parser
    chat = ChatFormat(data, tokenizer, stop_token_ids, parser)
    if config.custom_generate_function_path:
        return CustomAgent(config.custom_generate_function_path, chat, limits, args)
    _check_prompts(data, config)
    if config.agent_env:
        limits = replace(limits, concurrency=limits.concurrency or _DEFAULT_ENVIRONMENTS)
        return EnvironmentAgent(config.agent_env, chat, limits, args)
    # An external agent may use no tools. Unless the run shows that it will, only a request with tools is refused.
    if chat.tool_error and (
        config.has_tools or config.tool_call_parser != "auto" or any(prompt.tools for prompt in data.prompts())
    ):
        raise InputError(chat.tool_error)
    sessions = replace(limits, concurrency=limits.concurrency or _DEFAULT_SESSIONS)
    if config.openenv_url:
        from relax_rollout.agents.openenv_agent import OpenEnvAgent

        return OpenEnvAgent(config, chat, sessions, has_reward)
    if taskset:
        from relax_rollout.agents.verifiers_agent import VerifiersAgent

        return VerifiersAgent(taskset, chat, sessions)
    if config.agent_command:
        from relax_rollout.agents.command import CommandAgent

        limits = replace(limits, concurrency=limits.concurrency or _DEFAULT_PROCESSES)
        return CommandAgent(config.agent_command, config.agent_cwd, chat, limits)
    # Each tool call has its own timeout. An episode timeout would also fail the episodes queued behind a hung tool.
    return ToolAgent(toolbox, chat, replace(limits, seconds=None))


def load_taskset(config: AgentConfig) -> "Taskset | None":
    if not config.verifiers_env:
        return None
    from relax_rollout.agents.verifiers_agent import Taskset

    return Taskset(config)


def _check_prompts(data: Data, config: AgentConfig) -> None:
    if not data.render.has_template:
        raise InputError(
            "An agent's turns need a chat template, but the model's tokenizer has none. Use an instruct model, or "
            "give one with --chat-template FILE."
        )
    if data.render.continues:
        raise InputError("An agent's turn is a whole message. Remove continue_final_message.")
    for prompt in data.prompts():
        place = f"{prompt.source}, row {prompt.metadata.get('row')}"
        if not prompt.tokens and config.has_tools:
            setting = "agent_tools" if config.agent_tools else "mcp_servers"
            raise InputError(f"{setting} needs questions for the model to answer. Set --prompt-data.")
        if prompt.tokens and not prompt.messages:
            raise InputError(
                f"{place}: an agent needs messages, and this prompt is text that takes no chat template. Leave "
                "apply_chat_template unset, and the template's markers out of the text."
            )
        kinds = {part["type"] for message in prompt.messages for part in parts_of(message["content"])}
        if config.agent_command and kinds - {"text", "image"}:
            raise InputError(f"{place}: agent_command takes prompts with images, but not with video or audio.")
