"""Read the rows of SFT and DPO, and leave out those that teach nothing."""

import logging
from collections.abc import Iterable, Iterator

from relax_core import InputError
from relax_rollout.data.columns import Columns, Example
from relax_rollout.data.config import Source
from relax_rollout.data.encoding import EncodedPrompt, PromptEncoder
from relax_rollout.data.locations import GYM, is_empty_task
from relax_rollout.data.response_columns import ResponseColumns, is_trained
from relax_rollout.data.response_encoding import ResponseEncoder
from relax_rollout.data.row import Place, Row

logger = logging.getLogger(__name__)

Unusable = dict[str, list[Place]]

_NO_REPLY = "nothing to train on: no assistant message with content follows a user's"
_EMPTY_SIDE = "an empty chosen or rejected response"
_EQUAL_SIDES = "the same response as chosen and as rejected"
_ROWS_SHOWN = 5


class ResponseReader:
    def __init__(self, encoder: PromptEncoder, loss_type: str, has_reward: bool) -> None:
        if encoder.render.continues:
            raise InputError(f"{loss_type} trains on whole messages. Remove continue_final_message.")
        self._config, self._encoder, self._is_pairs = encoder.config, encoder, loss_type == "dpo"
        self._with_responses = ResponseEncoder(encoder)
        self._has_reward, self._takes_labels = has_reward, not self._config.prompt_data

    def columns(self, source: Source, named: Columns, first: Row, *, held_out: bool) -> ResponseColumns | None:
        """None for an evaluation set that has only prompts, for a reward to score."""
        config, prompts = self._config, named.with_detected_keys(first)
        if is_empty_task(source.path):
            if held_out:
                return None
            raise InputError("There are no responses to train on. Set prompt_data.")
        if self._is_pairs:
            columns = ResponseColumns.for_dpo(prompts, config.chosen_key, config.rejected_key)
        else:
            columns = ResponseColumns.for_sft(prompts, first, config.response_key, named)
        if not held_out:
            self._takes_labels |= columns.takes_labels
            if columns.takes_labels and columns.found_in(first):
                logger.info("%s: there is no column of responses, so '%s' is learned.", source.path, *columns.keys)
            return columns
        # An evaluation set's labels are for the reward, if there is one. Otherwise they are read as in training.
        is_scored = self._has_reward or source.path.startswith(GYM)
        may_read = not columns.takes_labels or (self._takes_labels and not is_scored)
        return columns if may_read and columns.found_in(first) else None

    def read(
        self, rows: Iterable[Row], columns: ResponseColumns, unusable: Unusable, *, keeps_columns: bool
    ) -> Iterator[EncodedPrompt]:
        """Adds the rows that it leaves out to `unusable`. Only a reward reads a row's other columns."""

        def usable() -> Iterator[Example]:
            for example in map(columns.pick, rows):
                assert example.replies is not None
                if all(any(map(is_trained, side)) for side in example.replies.sides):
                    yield example if keeps_columns else example._replace(columns={})
                else:
                    unusable.setdefault(_EMPTY_SIDE if self._is_pairs else _NO_REPLY, []).append(example.place)

        for encoded in map(self._with_responses, self._encoder.encode(usable())):
            sides = [[r.tokens.tobytes() for r in encoded.responses if r.rejected == side] for side in (False, True)]
            if sides[0] == sides[1]:  # Compare the tokens, since a template may trim what differs.
                unusable.setdefault(_EQUAL_SIDES if sides[0] else _NO_REPLY, []).append(encoded.example.place)
            else:
                yield encoded


def report_unusable(location: str, unusable: Unusable, kept: int) -> None:
    total = kept + sum(map(len, unusable.values()))
    problems = [
        f"{len(places)} of {total} rows have {reason}. First: "
        + ", ".join(f"{place.unit} {place.number}" for place in places[:_ROWS_SHOWN])
        for reason, places in unusable.items()
    ]
    if problems and not kept:
        raise InputError(f"{location}: no row is left, as {'. '.join(problems)}.")
    for problem in problems:
        logger.warning("%s: %s. They are left out.", location, problem)
