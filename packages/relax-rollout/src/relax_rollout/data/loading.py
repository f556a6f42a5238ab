"""From a config to training and evaluation prompts: read, pick columns, tokenize, drop what is too long."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

from relax_core import InputError, MediaKind, Prompt
from relax_rollout.chat.template import Tokenizer
from relax_rollout.chat.turns import EndOfTurn
from relax_rollout.data import usage
from relax_rollout.data.columns import Columns, Example
from relax_rollout.data.config import DataConfig, Source
from relax_rollout.data.content_parts import KINDS
from relax_rollout.data.encoding import EncodedPrompt, PromptEncoder
from relax_rollout.data.endless_table import EndlessTable
from relax_rollout.data.locations import GENERATED, GYM, is_empty_task, media_folder
from relax_rollout.data.media_columns import MediaColumns
from relax_rollout.data.reading import numbered_rows, read_rows, stratified_rows
from relax_rollout.data.rendering import ChatRenderer
from relax_rollout.data.responses import ResponseReader, report_unusable
from relax_rollout.data.row import Place, Row, first_repeated
from relax_rollout.data.stream import PromptStream
from relax_rollout.data.table import PromptTable
from relax_rollout.data.tasks import media_keys
from relax_rollout.gym.source import GymSource, GymWorker, refuse_training_questions
from relax_rollout.media import MediaEncoder

logger = logging.getLogger(__name__)

_ROWS_SHOWN = 5
_MEDIA_LOG_INTERVAL = 5000


@dataclass(frozen=True, kw_only=True)
class Data:
    """A run's prompts. `too_long` counts the dropped ones, for each source or evaluation set that had any."""

    train: PromptStream | None
    evals: dict[str, PromptTable]
    too_long: dict[str, int]
    unusable: dict[str, int]
    """Likewise, the rows of SFT or DPO that teach nothing."""
    render: ChatRenderer
    end_of_turn: EndOfTurn
    """The stop tokens or string that end a reply. Empty if no prompt uses the chat template."""
    media: MediaEncoder | None
    """None for a text model."""
    trained_media: frozenset[MediaKind]
    empty: tuple[str, ...]
    """The sources and evaluation sets whose prompts are empty, for an agent to fill."""
    converted: bool
    """Whether normalizing changed a training row. Runs in folder format 1 did not normalize rows."""

    def prompts(self) -> Iterator[Prompt]:
        """Every kept prompt once, without its media: training first, then evaluation."""
        for table in (*(self.train.tables if self.train else ()), *self.evals.values()):
            yield from table.without_media()


def load_data(
    config: DataConfig,
    tokenizer: Tokenizer,
    *,
    seed: int,
    max_prompt_tokens: int,
    processor: Any = None,
    tools: Sequence[Mapping[str, Any]] = (),
    eos_token_ids: Collection[int] = (),
    own_template: bool = False,
    takes_turns: bool = False,
    chosen: Collection[str] = (),
    loss_type: str = "policy_loss",
    has_reward: bool = False,
    given_rows: Mapping[str, Sequence[dict[str, Any]]] | None = None,
) -> Data:
    """Read and check every row, raising `InputError` at the first mistake.

    `max_prompt_tokens` is the room that the model's context leaves for a prompt. `processor` is a multimodal model's.
    The chat template shows `tools` before each row's own. The prompts that it rendered carry their `messages` and
    `tools`.

    `eos_token_ids` are the model's, `own_template` says that the user gave the chat template, and `takes_turns` that
    an agent will render messages. They decide whether text takes the template. A setting named in `chosen` is refused
    if it makes no difference to any row. For a `loss_type` of sft or dpo, the prompts have `responses`.
    `given_rows` has the rows of the locations that an agent provides.
    """
    sources = config.sources()
    names = [source.name for source in sources]
    if config.prompt_data is not None and not sources:
        raise InputError("prompt_data is empty. Give a path or at least one source.")
    if repeated := first_repeated(names):
        raise InputError(f"prompt_data has several sources called '{repeated}'. Give each its own name.")
    eval_sets = []
    for name, path in config.eval_prompt_data.items():
        if not name or not path:
            raise InputError(f"eval_prompt_data needs a name and a path for each set, but has '{name}': '{path}'.")
        eval_sets += [Source(path=path, name=name, input_key=config.eval_input_key, label_key=config.eval_label_key)]
    empty = [source for source in (*sources, *eval_sets) if is_empty_task(source.path)]
    if empty and not takes_turns:
        raise InputError(f"{empty[0].path} has no prompts. It is for an agent that makes its own, such as agent_env.")

    refuse_training_questions([source.path for source in sources], config.eval_prompt_data.values())

    media = MediaEncoder(processor, config) if processor is not None else None
    _check_model_takes_media(config, media)
    encoder = PromptEncoder(config, tokenizer, media, tuple(tools), eos_token_ids, own_template, takes_turns)
    responses = None if loss_type == "policy_loss" else ResponseReader(encoder, loss_type, has_reward)
    loader = _Loader(encoder, max_prompt_tokens, responses, seed, given_rows or {})
    tables = [loader.load(source, held_out=False) for source in sources]
    evals = {source.name: loader.load(source, held_out=True) for source in eval_sets}
    usage.refuse_unused(config, loader.used, chosen, encoder.render.template)
    named = [*zip(names, tables, strict=True), *((f"eval/{n}" if n in names else n, evals[n]) for n in evals)]
    return Data(
        train=PromptStream(tables, seed=seed, shuffle=config.rollout_shuffle) if tables else None,
        evals=evals,
        too_long={name: len(table.too_long) for name, table in named if table.too_long},
        unusable={name: sum(map(len, table.unusable.values())) for name, table in named if table.unusable},
        render=encoder.render,
        end_of_turn=encoder.end_of_turn,
        media=media,
        trained_media=frozenset(kind for table in tables for kind in table.media_kinds),
        empty=tuple(source.name for source in empty),
        converted=loader.converted,
    )


def _check_model_takes_media(config: DataConfig, media: MediaEncoder | None) -> None:
    takes = f"text and {', '.join(media.kinds)}" if media else "text"
    paths = [*(source.path for source in config.sources()), *config.eval_prompt_data.values()]
    needs = {"multimodal_keys": config.multimodal_keys} | {path: media_keys(path) for path in paths}
    for origin, keys in needs.items():
        if lacking := {kind for kind, key in keys.items() if key}.difference(media.kinds if media else ()):
            raise InputError(f"{origin} has {min(lacking)} files, but the model takes only {takes}.")
    if config.processor_kwargs and not media:
        raise InputError("processor_kwargs is for multimodal models, but the model takes only text.")


class _Loader:
    def __init__(
        self,
        encoder: PromptEncoder,
        max_prompt_tokens: int,
        responses: ResponseReader | None,
        seed: int,
        given_rows: Mapping[str, Any],
    ) -> None:
        self._config, self._encoder, self._given_rows = encoder.config, encoder, given_rows
        self._responses = responses
        self._context = max_prompt_tokens + 1
        self.used: set[str] = set()
        self.converted = False
        self._seed, self._gym = seed, GymWorker()
        asked = encoder.config.rollout_max_prompt_len
        if asked is not None and asked <= max_prompt_tokens:
            self._limit, self._limit_origin = asked, "rollout_max_prompt_len"
        else:
            self._limit, self._limit_origin = max_prompt_tokens, "what the model's context leaves for a prompt"

    def load(self, source: Source, *, held_out: bool) -> PromptTable:
        if source.path.startswith(GYM) and not held_out:
            return self._endless(source)
        rows = self._rows(source, held_out)
        named = self._columns(source, held_out)
        columns = named.with_detected_keys(first_row := next(rows))
        rows = chain([first_row], rows)
        table, used = PromptTable(source), usage.used_by_source(source, held_out)
        prompts: Iterator[EncodedPrompt]
        if self._responses and (sides := self._responses.columns(source, named, first_row, held_out=held_out)):
            prompts = self._responses.read(rows, sides, table.unusable, keeps_columns=held_out)
        elif is_empty_task(source.path):
            prompts = map(self._empty_prompt, rows)
        else:
            prompts = self._encoder.encode(map(columns.pick, rows))
        unlabelled: list[Place] = []
        for encoded in prompts:
            example, place = encoded.example, encoded.example.place
            used |= usage.used_by_prompt(encoded)
            self.converted |= example.converted and not held_out
            if place.number % _MEDIA_LOG_INTERVAL == 0 and used.intersection(KINDS):
                logger.info("%s: media checked up to %s %d.", source.path, place.unit, place.number)
            if example.label in (None, "") and (held_out or not encoded.responses):
                unlabelled.append(place)
            if len(encoded.tokens) <= self._limit and encoded.length <= self._context:
                table.append(encoded)
            else:
                table.too_long.append((place, encoded.length))
        report_unusable(source.path, table.unusable, kept=len(table) + len(table.too_long))
        if not source.path.startswith(GENERATED):
            usage.warn_of_absent_columns(self._config, used, source.path)
        self.used |= used
        if (count := len(unlabelled)) and (columns.label_key or count < len(table) + len(table.too_long)):
            # Not an error: in a file that mixes rewards, some rows need no label.
            first = ", ".join(f"{place.unit} {place.number}" for place in unlabelled[:_ROWS_SHOWN])
            logger.warning("%s: rows with a missing or empty label: %d. First: %s.", source.path, count, first)
        if table.too_long:
            self._report_dropped(source, table.too_long, kept=len(table))
        return table

    def _endless(self, source: Source) -> PromptTable:
        gym, columns = GymSource(source.path, self._gym), self._columns(source, held_out=False)
        if gym.held_out:
            raise InputError(f"prompt_data: {source.path} is for evaluation. Leave out /heldout.")
        key = f"{self._seed if self._config.rollout_shuffle else ''}/{gym.generator.options}"
        encoder, reader, sides = self._encoder, self._responses, None
        if reader:
            if (first := gym.fresh_row(key, 1)).get("label") is None:
                raise InputError(f"{source.path} gives no answers to train on. Only its grader can score a response.")
            sides = reader.columns(source, columns, first, held_out=False)

        def make(index: int, attempt: int) -> EncodedPrompt | None:
            row = gym.fresh_row(f"{key}/{index}/{attempt}", index + 1)
            if reader and sides:
                return next(reader.read([row], sides, {}, keeps_columns=False), None)
            return next(encoder.encode([columns.pick(row)]))

        is_chosen = self._config.rollout_max_prompt_len is not None
        table = EndlessTable(source, make, limit=self._limit, limit_is_chosen=is_chosen, context=self._context)
        self.used |= usage.used_by_prompt(table.first[0])
        return table

    def _rows(self, source: Source, held_out: bool) -> Iterator[Row]:
        config = self._config
        if source.path.startswith(GYM):
            return GymSource(source.path, self._gym).fixed_rows(config.eval_max_prompts)
        read = partial(read_rows, source.path, csv_delimiter=config.csv_delimiter, held_out=held_out)
        if source.path in self._given_rows:
            read = partial(numbered_rows, source.path, self._given_rows[source.path])
        if not (held_out and config.eval_max_prompts):
            return read()
        if config.eval_subset == "first":
            return islice(read(), config.eval_max_prompts)
        return stratified_rows(read, config.eval_max_prompts)

    def _columns(self, source: Source, held_out: bool) -> Columns:
        config, media = self._config, self._encoder.media
        if source.path.startswith(GENERATED):
            return Columns(media=MediaColumns(keys=media_keys(source.path), encoder=media))
        return Columns(
            input_key=source.input_key or config.input_key,
            label_key=source.label_key or config.label_key,
            metadata_key=config.metadata_key,
            setting_prefix="eval_" if held_out else "",
            media=MediaColumns(keys=config.multimodal_keys, folder=media_folder(source.path), encoder=media),
            tool_key=config.tool_key,
            continues=self._encoder.render.continues,
        )

    def _empty_prompt(self, row: Row) -> EncodedPrompt:
        """A template cannot render an empty prompt, so the agent renders it once it has a first message."""
        system = self._config.system_prompt
        example = Example(row.place, [], None, row.columns, {}, [], {})
        messages = ({"role": "system", "content": system},) if system else ()
        return EncodedPrompt(example, "", [], messages=messages, tools=self._encoder.tools)

    def _report_dropped(self, source: Source, dropped: list[tuple[Place, int]], kept: int) -> None:
        noun, limit = "prompt", f"longer than {self._limit} tokens ({self._limit_origin})"
        if self._responses:
            also = f", or with a prompt {limit}" * (self._limit + 1 < self._context)
            noun, limit = "row", f"longer than the context of {self._context} tokens (rollout_max_context_len){also}"
        if not kept:
            shortest = min(length for _, length in dropped)
            raise InputError(f"{source.path}: every {noun} is {limit}. The shortest has {shortest}.")
        first = ", ".join(f"{at.unit} {at.number} ({length} tokens)" for at, length in dropped[:_ROWS_SHOWN])
        total = kept + len(dropped)
        logger.warning("%s: dropped %d of %d %ss %s. First: %s.", source.path, len(dropped), total, noun, limit, first)
