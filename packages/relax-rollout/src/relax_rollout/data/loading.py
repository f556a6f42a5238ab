"""From a config to training and evaluation prompts: read, pick columns, tokenise, drop what is too long."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from relax_core.errors import InputError
from relax_core.sample import Prompt
from relax_rollout.data.columns import Columns
from relax_rollout.data.config import DataConfig, Source
from relax_rollout.data.encoding import PromptEncoder
from relax_rollout.data.locations import BUILTIN, media_folder
from relax_rollout.data.reading import read_rows
from relax_rollout.data.rendering import ChatRenderer
from relax_rollout.data.row import Place, first_repeated
from relax_rollout.data.stream import PromptStream
from relax_rollout.data.table import PromptTable
from relax_rollout.data.tasks import media_keys
from relax_rollout.media import MediaEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_ROWS_SHOWN = 5
_MEDIA_ROWS_A_LOG_LINE = 5000


@dataclass(frozen=True, kw_only=True)
class Data:
    """A run's prompts. `too_long` counts the dropped ones, for each source or evaluation set that had any."""

    train: PromptStream | None
    evals: dict[str, PromptTable]
    too_long: dict[str, int]
    render: ChatRenderer
    """What rendered the prompts."""
    media: MediaEncoder | None
    """None for a text model."""

    def prompts(self) -> Iterator[Prompt]:
        """Every kept prompt once, without its media: training first, then evaluation."""
        if self.train is not None:
            yield from self.train.prompts()
        for prompts in self.evals.values():
            yield from prompts.without_media()


def load_data(
    config: DataConfig,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    seed: int,
    max_prompt_tokens: int,
    processor: Any = None,
    tools: Sequence[Mapping[str, Any]] = (),
) -> Data:
    """Read and check every row, raising `InputError` at the first mistake.

    `max_prompt_tokens` is the room that the model's context leaves for a prompt. `processor` is that of a model that
    sees or hears. The chat template shows `tools` before each row's own. The prompts that it rendered carry their
    `messages` and `tools`.
    """
    sources = config.sources()
    names = [source.name for source in sources]
    if config.prompt_data is not None and not sources:
        raise InputError("prompt_data is empty. Give a path or at least one source.")
    if repeated := first_repeated(names):
        raise InputError(f"prompt_data has several sources called '{repeated}'. Give each its own name.")

    media = MediaEncoder(processor, config) if processor is not None else None
    _check_model_takes_media(config, media)
    encoder = PromptEncoder(config, tokenizer, media=media, tools=tools)
    loader = _Loader(config, encoder, max_prompt_tokens)
    too_long: dict[str, int] = {}
    evals: dict[str, PromptTable] = {}
    tables: list[PromptTable] = []
    for source in sources:
        table, too_long[source.name] = loader.load(source)
        tables.append(table)
    for name, path in config.eval_prompt_data.items():
        if not name or not path:
            raise InputError(f"eval_prompt_data needs a name and a path for each set, but has '{name}': '{path}'.")
        source = Source(path=path, name=name, input_key=config.eval_input_key, label_key=config.eval_label_key)
        table, dropped = loader.load(source, max_rows=config.eval_max_prompts, setting_prefix="eval_")
        too_long[f"eval/{name}" if name in names else name] = dropped
        evals[name] = table
    return Data(
        train=PromptStream(tables, seed=seed, shuffle=config.rollout_shuffle) if tables else None,
        evals=evals,
        too_long={name: count for name, count in too_long.items() if count},
        render=encoder.render,
        media=media,
    )


def _check_model_takes_media(config: DataConfig, media: MediaEncoder | None) -> None:
    takes = f"text and {', '.join(media.kinds)}" if media else "text"
    paths = [*(source.path for source in config.sources()), *config.eval_prompt_data.values()]
    needs = {"multimodal_keys": config.multimodal_keys} | {path: media_keys(path) for path in paths}
    for origin, kinds in needs.items():
        if lacking := kinds.keys() - (media.kinds if media else ()):
            raise InputError(f"{origin} has {min(lacking)} files, but the model takes only {takes}.")
    if config.processor_kwargs and not media:
        raise InputError("processor_kwargs is for models that see or hear, but the model takes only text.")


class _Loader:
    def __init__(self, config: DataConfig, encoder: PromptEncoder, max_prompt_tokens: int) -> None:
        self._config = config
        self._encoder = encoder
        asked = config.rollout_max_prompt_len
        if asked is not None and asked <= max_prompt_tokens:
            self._limit, self._limit_origin = asked, "rollout_max_prompt_len"
        else:
            self._limit, self._limit_origin = max_prompt_tokens, "what the model's context leaves for a prompt"

    def load(self, source: Source, max_rows: int | None = None, setting_prefix: str = "") -> tuple[PromptTable, int]:
        """The prompts that fit, and how many did not."""
        rows = islice(read_rows(source.path, csv_delimiter=self._config.csv_delimiter), max_rows)
        first_row, asked = next(rows), self._columns(source, setting_prefix)
        columns = asked.fitted_to(first_row)
        table = PromptTable(source)
        dropped: list[tuple[Place, int]] = []
        unlabelled: list[int] = []
        has_metadata = has_tools = False
        for encoded in self._encoder.encode(map(columns.pick, chain([first_row], rows))):
            example = encoded.example
            has_metadata |= example.metadata is not None
            if table.has_media and example.place.number % _MEDIA_ROWS_A_LOG_LINE == 0:
                logger.info("%s: media checked up to %s %d.", source.path, example.place.unit, example.place.number)
            has_tools |= bool(example.tools)
            if example.label in (None, ""):
                unlabelled.append(example.place.number)
            if len(encoded.tokens) <= self._limit:
                table.append(encoded)
            else:
                dropped.append((example.place, len(encoded.tokens)))
        if asked.metadata_key not in (None, "metadata") and not has_metadata:
            # Not an error, as one key serves every source and evaluation set.
            logger.warning("%s: no row has the column '%s' (metadata_key).", source.path, columns.metadata_key)
        if columns.tool_key and not has_tools:
            logger.warning("%s: no row has tools in the column '%s' (tool_key).", source.path, columns.tool_key)
        if asked.media_keys and not table.has_media and not dropped:
            keys = "' or '".join(columns.media_keys.values())
            logger.warning("%s: no row has files in the column '%s' (multimodal_keys).", source.path, keys)
        if unlabelled and (columns.label_key or len(unlabelled) < len(table) + len(dropped)):
            # Not an error either: in a file that mixes rewards, some rows need no label.
            first = ", ".join(f"{example.place.unit} {number}" for number in unlabelled[:_ROWS_SHOWN])
            logger.warning(
                "%s: rows with a missing or empty label: %d. First: %s.", source.path, len(unlabelled), first
            )
        if dropped:
            self._report_dropped(source, dropped, kept=len(table))
        return table, len(dropped)

    def _columns(self, source: Source, setting_prefix: str) -> Columns:
        if source.path.startswith(BUILTIN):
            return Columns(media_keys=media_keys(source.path))
        return Columns(
            input_key=source.input_key or self._config.input_key,
            label_key=source.label_key or self._config.label_key,
            metadata_key=self._config.metadata_key,
            setting_prefix=setting_prefix,
            media_keys=self._config.multimodal_keys,
            tool_key=self._config.tool_key,
            folder=media_folder(source.path),
        )

    def _report_dropped(self, source: Source, dropped: list[tuple[Place, int]], kept: int) -> None:
        limit = f"longer than {self._limit} tokens ({self._limit_origin})"
        if not kept:
            shortest = min(length for _, length in dropped)
            raise InputError(f"{source.path}: every prompt is {limit}. The shortest has {shortest}.")
        first = ", ".join(f"{at.unit} {at.number} ({length} tokens)" for at, length in dropped[:_ROWS_SHOWN])
        total = kept + len(dropped)
        logger.warning("%s: dropped %d of %d prompts %s. First: %s.", source.path, len(dropped), total, limit, first)
