"""Where prompts come from and how their rows are read."""

import datetime
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from relax_core import MediaKind, Settings
from relax_rollout.data.locations import HUB, HubLocation, absolute_function, absolute_location, default_name

_NonEmpty = Annotated[str, Field(min_length=1)]
_RESERVED_TEMPLATE_ARGUMENTS = {"conversation", "tokenize", "truncation", "max_length", "padding", "return_tensors"}


class Source(Settings):
    """One part of a mixture."""

    path: _NonEmpty
    """A file, hf:OWNER/NAME[:CONFIG][@SPLIT], builtin:NAME or reasoning-gym:NAME."""
    weight: PositiveFloat = 1.0
    """This source's share of the prompts drawn, relative to the other weights and whatever its size."""
    name: str = ""
    """What samples and messages call this source. The default is the file's stem."""
    input_key: _NonEmpty | None = None
    """The column of prompts, where it differs from the run's."""
    label_key: _NonEmpty | None = None
    """The column of labels, where it differs from the run's."""
    rm_type: _NonEmpty | None = None
    """The built-in reward for this source's rows."""
    custom_rm_path: _NonEmpty | None = None
    """Your own reward function for this source's rows."""

    @model_validator(mode="before")
    @classmethod
    def _name_after_path(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"path": given}
        if isinstance(given, dict) and not given.get("name") and isinstance(given.get("path"), str):
            return {**given, "name": default_name(given["path"])}
        return given

    @model_validator(mode="after")
    def _one_reward(self) -> Self:
        if self.rm_type and self.custom_rm_path:
            raise ValueError(f"source '{self.name}' sets both rm_type and custom_rm_path. Keep one.")
        return self


class DataConfig(Settings):
    """Data"""

    prompt_data: str | list[Source] | None = None
    """Training prompts: a .jsonl, .json, .csv, .tsv or .parquet file, hf:OWNER/NAME[:CONFIG][@SPLIT],
    builtin:NAME, reasoning-gym:NAME[?OPTION=VALUE&...], or a list of sources to mix."""
    input_key: _NonEmpty | None = None
    """The column of prompts, each a text or a list of messages. Dots reach into nested objects. Unset: the first
    there is of 'input', 'prompt', 'messages' and 'conversations', or Alpaca's 'instruction' and 'input' together."""
    label_key: _NonEmpty | None = None
    """The column of labels that the reward receives. Unset: 'label' if there is one, or verl's
    'reward_model.ground_truth'."""
    response_key: _NonEmpty | None = None
    """For sft, the column of responses, each a text or a list of messages. Unset: the first there is of 'completion',
    'response', 'output' and 'chosen', or else the conversation's assistant messages, or else the label."""
    chosen_key: _NonEmpty | None = None
    """For dpo, the column of preferred responses. Unset: 'chosen'."""
    rejected_key: _NonEmpty | None = None
    """For dpo, the column of the other responses. Unset: 'rejected'."""
    metadata_key: _NonEmpty | None = None
    """A column of objects that the reward receives as metadata. Unset: 'metadata' if there is one, or verl's
    'extra_info'."""
    multimodal_keys: dict[MediaKind, str] = Field(default={})
    """The columns of images, video and audio, as in {"image": "photos"}. Their paths or bytes fill the prompt's
    <image>, <video> and <audio> markers in order. Unset: 'image' or 'images', and likewise for the other kinds.
    {"image": ""} reads none."""
    processor_kwargs: dict[str, Any] = Field(default={})
    """Settings for the processor of a multimodal model, such as {"do_image_splitting": false} or
    {"fps": 1}."""
    tool_key: str | None = None
    """A column of tool schemas, which the chat template shows to the model. Unset: 'tools' if there is one. An empty
    name reads none."""
    apply_chat_template: bool | None = None
    """Send each text prompt through the model's chat template as a user message. Lists of messages always go. Unset:
    yes for a chat-tuned model, unless the prompt already has the template's markers."""
    apply_chat_template_kwargs: dict[str, Any] = Field(default={})
    """Extra arguments for the chat template, such as {"enable_thinking": false}."""
    chat_template_date: datetime.date | None = None
    """The current date for a chat template that prints one, as YYYY-MM-DD. Unset: the day that the run starts,
    which a resume keeps."""
    system_prompt: str | None = None
    """A system message for every prompt that has none. Needs the chat template."""
    rollout_shuffle: bool = True
    """Draw each source's rows in a new random order every epoch. False draws them in file order."""
    rollout_max_prompt_len: PositiveInt | None = None
    """Drop prompts of more tokens than this, chat template included. They are counted and never truncated."""
    eval_prompt_data: dict[str, str] = Field(default={})
    """Evaluation sets, as NAME to path."""
    eval_input_key: _NonEmpty | None = None
    """The column of prompts in evaluation sets. The default is input_key."""
    eval_label_key: _NonEmpty | None = None
    """The column of labels in evaluation sets. The default is label_key."""
    eval_max_prompts: PositiveInt | None = None
    """Use only this many rows of each evaluation set."""
    eval_subset: Literal["spread", "first"] = "spread"
    """Which rows --eval-max-prompts takes: some from all over the set, the same in every run, or its first ones."""
    csv_delimiter: Annotated[str, Field(pattern=r'^[^"\r\n ]$')] | None = None
    """The character between cells in .csv files. Unset: the comma, tab, semicolon or bar that the header uses. A
    .tsv file always has tabs."""

    @field_validator("apply_chat_template_kwargs")
    @classmethod
    def _only_rendering_arguments(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if reserved := sorted(_RESERVED_TEMPLATE_ARGUMENTS & arguments.keys()):
            raise ValueError(f"'{reserved[0]}' cannot be set here: the template only renders text. Remove it.")
        return arguments

    @staticmethod
    def upgrade_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
        """The overrides that keep the meaning of the settings stored in a run folder of format 1."""
        evals = {
            name: f"{path}@train" if path.startswith(HUB) and not HubLocation.parse(path).split else path
            for name, path in (stored.get("eval_prompt_data") or {}).items()
        }
        return {"tool_key": stored.get("tool_key") or "", "eval_subset": "first", "eval_prompt_data": evals}

    def sources(self) -> list[Source]:
        """The training sources, however `prompt_data` was written."""
        if isinstance(self.prompt_data, str):
            return [Source(path=self.prompt_data)] if self.prompt_data else []
        return list(self.prompt_data or [])

    def absolute_paths(self) -> dict[str, Any]:
        """`prompt_data` and `eval_prompt_data` with their paths made absolute."""
        evals = {name: absolute_location(path) for name, path in self.eval_prompt_data.items()}
        if isinstance(self.prompt_data, str):
            return {"prompt_data": absolute_location(self.prompt_data), "eval_prompt_data": evals}
        train = None if self.prompt_data is None else list(map(_with_absolute_paths, self.prompt_data))
        return {"prompt_data": train, "eval_prompt_data": evals}


def _with_absolute_paths(source: Source) -> dict[str, Any]:
    paths = {"path": absolute_location(source.path), "custom_rm_path": absolute_function(source.custom_rm_path)}
    return source.model_copy(update=paths).model_dump(exclude_none=True)
