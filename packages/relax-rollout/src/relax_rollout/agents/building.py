"""Build the agent that the settings describe."""

from collections.abc import Collection
from dataclasses import replace

from relax_core import Agent, InputError, Limits
from relax_rollout.agents.chat_format import ChatFormat
from relax_rollout.agents.config import AgentConfig
from relax_rollout.agents.custom import CustomAgent
from relax_rollout.agents.environment import EnvironmentAgent
from relax_rollout.agents.tool_agent import ToolAgent
from relax_rollout.agents.toolbox import Toolbox
from relax_rollout.chat.fallbacks import parts_of
from relax_rollout.chat.template import Tokenizer
from relax_rollout.data.loading import Data

_DEFAULT_PROCESSES = 16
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
) -> Agent:
    """The agent that the config asks for, checked and with nothing started.

    `args` is the first argument of the user's code. For `lockstep`, see `Limits`.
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
    parser = config.tool_call_parser if config.agent_tools or config.agent_command else None
    chat = ChatFormat(data, tokenizer, stop_token_ids, parser)
    if config.custom_generate_function_path:
        return CustomAgent(config.custom_generate_function_path, chat, limits, args)
    _check_prompts(data, config)
    if config.agent_env:
        limits = replace(limits, concurrency=limits.concurrency or _DEFAULT_ENVIRONMENTS)
        return EnvironmentAgent(config.agent_env, chat, limits, args)
    # An external agent may use no tools. Unless the run shows that it will, only a request with tools is refused.
    if chat.tool_error and (
        config.agent_tools or config.tool_call_parser != "auto" or any(prompt.tools for prompt in data.prompts())
    ):
        raise InputError(chat.tool_error)
    if config.agent_command:
        from relax_rollout.agents.command import CommandAgent

        limits = replace(limits, concurrency=limits.concurrency or _DEFAULT_PROCESSES)
        return CommandAgent(config.agent_command, config.agent_cwd, chat, limits)
    # Each tool call has its own timeout. An episode timeout would also fail the episodes queued behind a hung tool.
    return ToolAgent(toolbox, chat, replace(limits, seconds=None))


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
        if not prompt.tokens and config.agent_tools:
            raise InputError("agent_tools needs questions for the model to answer. Set --prompt-data.")
        if prompt.tokens and not prompt.messages:
            raise InputError(
                f"{place}: an agent needs messages, and this prompt is text that takes no chat template. Leave "
                "apply_chat_template unset, and the template's markers out of the text."
            )
        kinds = {part["type"] for message in prompt.messages for part in parts_of(message["content"])}
        if config.agent_command and kinds - {"text", "image"}:
            raise InputError(f"{place}: agent_command takes prompts with images, but not with video or audio.")
