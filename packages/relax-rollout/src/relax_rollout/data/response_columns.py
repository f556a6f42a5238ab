"""Pick the responses that SFT and DPO learn out of a row's columns."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Self

from relax_core import Message
from relax_rollout.data.columns import CONVERSATION_KEYS, Columns, Example, Replies
from relax_rollout.data.content_parts import MediaPart
from relax_rollout.data.messages import Turn, messages_in_text, read_turn
from relax_rollout.data.row import Row, type_of

_RESPONSE_KEYS = ("completion", "response", "output", "chosen")
_PAIR_KEYS = ("chosen", "rejected")
# OpenAI's, slime's, ms-swift's and Axolotl's ways to keep a message out of the loss.
_LOSS_SWITCHES = ("weight", "step_loss_mask", "loss", "train")


def is_trained(message: Message) -> bool:
    has_text = bool(message["content"] if isinstance(message["content"], list) else message["content"].strip())
    is_off = any(message.get(switch) == 0 for switch in _LOSS_SWITCHES)
    return message["role"] == "assistant" and (has_text or "tool_calls" in message) and not is_off


@dataclass(frozen=True, kw_only=True)
class ResponseColumns:
    """`keys` name the one response of SFT, or the two of a pair. With none, the conversation has it."""

    prompts: Columns
    keys: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    """The setting behind each key, for messages."""
    takes_labels: bool = False

    @classmethod
    def for_sft(cls, prompts: Columns, first: Row, key: str | None, named: Columns) -> Self:
        """`prompts` has the keys that were detected, and `named` only those that the user gave."""
        if key is None:
            key = next(filter(first.has, _RESPONSE_KEYS), None)
            if key and named.label_key and named.label_key.lower() != key and not named.setting_prefix:
                raise first.place.error(
                    f"the response to learn could be '{key}' or the label '{named.label_key}'. Name it with "
                    "--response-key."
                )
        columns = cls(prompts=prompts, keys=(key,) if key else (), settings=("response_key",))
        return columns if key else columns._for_rows_like(first, named)

    def _for_rows_like(self, first: Row, named: Columns) -> Self:
        """Decide once for a source whether its conversations or its labels are learned."""
        others = () if named.input_key else filter(first.has, CONVERSATION_KEYS)
        for key in (self._input_key, *others):
            roles = [turn.message["role"] for turn in self._turns(first, key, first.get(key))]
            is_whole = key.lower() in CONVERSATION_KEYS and not named.label_key
            if "assistant" in (roles if is_whole else roles[-1:]):
                system_key = "system" if key.lower() in CONVERSATION_KEYS else self.prompts.system_key
                return replace(self, prompts=replace(self.prompts, input_key=key, system_key=system_key))
        label_key = self.label_key or "label"
        if not first.has(label_key) and self._input_key.lower() in CONVERSATION_KEYS:
            return self
        return replace(self, keys=(label_key if first.has(label_key) else _RESPONSE_KEYS[1],), takes_labels=True)

    @classmethod
    def for_dpo(cls, prompts: Columns, chosen: str | None, rejected: str | None) -> Self:
        keys = (chosen or _PAIR_KEYS[0], rejected or _PAIR_KEYS[1])
        return cls(prompts=prompts, keys=keys, settings=("chosen_key", "rejected_key"))

    @property
    def label_key(self) -> str | None:
        return self.prompts.label_key

    def found_in(self, row: Row) -> bool:
        """Whether an evaluation set has responses. It may have only prompts, for a reward to score."""
        if self.keys:
            return any(map(row.has, self.keys))
        turns = self._turns(row, self._input_key, row.get(self._input_key))
        return any(turn.message["role"] == "assistant" for turn in turns)

    def pick(self, row: Row) -> Example:
        row.place.check_nesting(row.columns)
        if self.takes_labels or not self.keys:
            self._refuse_unread_response(row)
        if not self.keys:
            return self._pick_conversation(row)
        cells = [row.require(key, setting) for key, setting in zip(self.keys, self.settings, strict=True)]
        if len(cells) == 1 and self.keys[0] != self._input_key and self._ends_with_a_reply(row):
            if cells[0] in (None, "") or self.takes_labels:
                return self._pick_conversation(row)
            raise row.place.error(
                f"the response to learn could be '{self.keys[0]}' or the assistant message that ends "
                f"'{self._input_key}'. Remove one, or learn the conversation with --response-key {self._input_key}."
            )
        sides = [self._side(row, key, cell) for key, cell in zip(self.keys, cells, strict=True)]
        if not any(side and side[0].message["role"] != "assistant" for side in sides):
            return self._example(row, sides, None, self._input_key)
        # Each side repeats the prompt, so that comes from the sides, whatever another column says.
        values = _as_values(cells[0], row, self.keys[0])
        if len(sides) == 1:
            return self._pick_whole(row, values, sides[0], self.keys[0])
        shared = sum(takewhile(bool, (one.message == other.message for one, other in zip(*sides, strict=False))))
        while shared and (shared == min(map(len, sides)) or sides[0][shared - 1].message["role"] == "assistant"):
            shared -= 1
        if not shared or any(side[shared].message["role"] != "assistant" for side in sides):
            raise row.place.error(
                f"'{self.keys[0]}' and '{self.keys[1]}' must share their prompt, and each go on with an assistant "
                f"message, but do not at message {shared + 1}."
            )
        return self._example(row, [side[shared:] for side in sides], values[:shared], self.keys[0])

    @property
    def _input_key(self) -> str:
        return self.prompts.input_key or "input"

    def _refuse_unread_response(self, row: Row) -> None:
        if key := next((key for key in _RESPONSE_KEYS if key not in self.keys and row.get(key) is not None), None):
            raise row.place.error(
                f"this row has a '{key}', but the first row has none, so it would not be learned. Give every row "
                "one, or name the column to learn with --response-key."
            )

    def _ends_with_a_reply(self, row: Row) -> bool:
        last = _as_values(row.get(self._input_key), row, self._input_key)[-1:]
        return any(turn.message["role"] == "assistant" for turn in self._turns(row, self._input_key, last))

    def _pick_conversation(self, row: Row) -> Example:
        key = self._input_key
        cell = row.require(key, f"{self.prompts.setting_prefix}input_key")
        return self._pick_whole(row, _as_values(cell, row, key), self._turns(row, key, cell), key)

    def _pick_whole(self, row: Row, values: list[Any], turns: list[Turn], key: str) -> Example:
        """The last run of assistant messages is the response, and the earlier ones are trained within its prompt."""
        end = max((index + 1 for index, turn in enumerate(turns) if is_trained(turn.message)), default=0)
        start = end
        while start and turns[start - 1].message["role"] == "assistant":
            start -= 1
        if not any(turn.message["role"] in ("user", "tool") for turn in turns[:start]):
            return Example(row.place, [], None, None, {}, [], {}, replies=Replies([[]]))
        example = self._example(row, [turns[start:end]], values[:start], key, trained_history=start)
        closing = turns[end - 1].message
        answer = closing if "tool_calls" in closing else closing["content"]
        return example if example.label is not None else example._replace(label=answer, stored_label=answer)

    def _example(
        self, row: Row, sides: list[list[Turn]], prompt: list[Any] | None, key: str, trained_history: int = 0
    ) -> Example:
        """`prompt` takes the place of the column `key`, unless it is None."""
        if any(isinstance(piece, MediaPart) for side in sides for turn in side for piece in turn.pieces):
            raise row.place.error("a response has media, which only the messages before it may have.")
        columns = self.prompts
        if prompt is not None:
            row = row._replace(columns=row.columns | {key: prompt}, padded=row.padded and row.padded | {key: prompt})
            columns = replace(columns, input_key=key, alpaca=False)
        # Here a prompt that ends with the assistant is a mistake, and not an answer to take as the label.
        example = replace(columns, continues=True).pick(row)
        messages = [[turn.message for turn in side] for side in sides]
        return example._replace(replies=Replies(messages, trained_history))

    def _turns(self, row: Row, key: str, cell: Any) -> list[Turn]:
        values = _as_values(cell, row, key)
        folder = self.prompts.media.folder
        return [read_turn(value, folder, row.place, f"message {n} of '{key}'") for n, value in enumerate(values, 1)]

    def _side(self, row: Row, key: str, cell: Any) -> list[Turn]:
        if turns := self._turns(row, key, cell):
            return turns
        if cell is None or cell == []:
            return []
        if isinstance(cell, bool) or not isinstance(cell, str | int | float):
            raise row.place.error(f"the response '{key}' must be text or messages, but is {type_of(cell)}.")
        return [Turn({"role": "assistant", "content": str(cell)}, [str(cell)])]


def _as_values(cell: Any, row: Row, key: str) -> list[Any]:
    """A cell's messages as they were written. Empty if it holds none."""
    if isinstance(cell, str):
        return messages_in_text(cell, row.place, key) or []
    if isinstance(cell, dict) and {"role", "from"} & cell.keys():
        return [cell]
    return cell if isinstance(cell, list) else []
