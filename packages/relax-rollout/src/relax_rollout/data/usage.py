"""Track which data settings affect any row, so that a chosen setting with no effect can be refused."""

import logging
from collections.abc import Collection

from relax_core import InputError
from relax_rollout.chat.template import ChatTemplate
from relax_rollout.data.config import DataConfig, Source
from relax_rollout.data.content_parts import KINDS
from relax_rollout.data.encoding import EncodedPrompt
from relax_rollout.data.locations import GENERATED, HUB, is_empty_task

logger = logging.getLogger(__name__)

_WITHOUT_EFFECT = {
    "input_key": "every source is a built-in task or names its own column",
    "label_key": "every source is a built-in task or names its own column",
    "eval_input_key": "every evaluation set is a built-in task",
    "eval_label_key": "every evaluation set is a built-in task",
    "metadata_key": "no row has that column",
    "tool_key": "no row has tools in that column",
    "multimodal_keys": "no row has files in a column that it names",
    "csv_delimiter": "no source is a .csv file",
    "system_prompt": "every prompt has a system message of its own",
    "apply_chat_template_kwargs": "no prompt goes through the chat template",
}


def used_by_source(source: Source, held_out: bool) -> set[str]:
    used = {"csv_delimiter"} if source.path.startswith(HUB) or source.path.lower().endswith(".csv") else set()
    if is_empty_task(source.path):
        used |= {"apply_chat_template_kwargs", "system_prompt"}
    if not source.path.startswith(GENERATED):
        used |= {key for key in ("input_key", "label_key") if not getattr(source, key)}
        used |= {"eval_input_key", "eval_label_key"} if held_out else set()
    return used


def used_by_prompt(encoded: EncodedPrompt) -> set[str]:
    """The settings that affect this prompt, and the kinds of media that it has."""
    example, prompt = encoded.example, encoded.example.prompt
    effects = {
        "metadata_key": example.metadata is not None and not example.place.location.startswith(GENERATED),
        "tool_key": example.tools,
        "apply_chat_template": isinstance(prompt, str),
        "apply_chat_template_kwargs": encoded.messages,
        "system_prompt": isinstance(prompt, str) or all(message["role"] != "system" for message in prompt),
    }
    return {name for name, effect in (*effects.items(), *example.files.items()) if effect}


def warn_of_absent_columns(config: DataConfig, used: set[str], location: str) -> None:
    """A column that one source lacks is not an error, as one key serves every source and evaluation set."""
    if config.metadata_key not in (None, "metadata") and "metadata_key" not in used:
        logger.warning("%s: no row has the column '%s' (metadata_key).", location, config.metadata_key)
    if config.tool_key and "tool_key" not in used:
        logger.warning("%s: no row has tools in the column '%s' (tool_key).", location, config.tool_key)
    if (keys := "' or '".join(filter(None, config.multimodal_keys.values()))) and used.isdisjoint(KINDS):
        logger.warning("%s: no row has files in the column '%s' (multimodal_keys).", location, keys)


def refuse_unused(config: DataConfig, used: set[str], chosen: Collection[str], template: ChatTemplate) -> None:
    if all(kind in used for kind, key in config.multimodal_keys.items() if key):
        used = used | {"multimodal_keys"}
    for name, reason in _WITHOUT_EFFECT.items():
        if name in chosen and getattr(config, name) and name not in used:
            raise InputError(f"{name} has no effect, as {reason}. Correct it or remove it.")
    if config.apply_chat_template is False and "apply_chat_template" in set(chosen) - used:
        raise InputError(
            "apply_chat_template is false, but every prompt is a list of messages, which needs the template. "
            "Remove it."
        )
    if "apply_chat_template_kwargs" in chosen and template.source and (unread := template.unread_arguments()):
        raise InputError(f"apply_chat_template_kwargs: the chat template never reads '{min(unread)}'. Remove it.")
    for source in config.sources():
        if "prompt_data" in chosen and source.path.startswith(GENERATED) and (source.input_key or source.label_key):
            raise InputError(f"prompt_data: {source.path} has no columns to choose. Remove its keys.")
