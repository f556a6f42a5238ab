"""A source that makes a fresh prompt for every draw."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from functools import lru_cache

from relax_core import InputError, Prompt
from relax_rollout.data.config import Source
from relax_rollout.data.encoding import EncodedPrompt
from relax_rollout.data.table import PromptTable

logger = logging.getLogger(__name__)

_EPOCH = 1000
_CHECKED = 32
_ATTEMPTS = 100
_CACHED = 1024


class EndlessTable(PromptTable):
    """`make(index, attempt)` must depend on nothing else. The table's length is only what counts as an epoch.

    None gives way to the next attempt, as does a prompt of more than `limit` tokens, or `context` with its response.
    Memory is planned before the rows exist, so a prompt gets twice the room of the longest of the first few, unless
    the user chose the limit. So does a response.
    """

    endless = True

    def __init__(
        self,
        source: Source,
        make: Callable[[int, int], EncodedPrompt | None],
        *,
        limit: int,
        limit_is_chosen: bool,
        context: int,
    ) -> None:
        super().__init__(source)
        self._make, self._warned = lru_cache(_CACHED)(make), False  # A prompt that was put back is drawn again.
        self.longest, self._context = limit, context
        self.first = [self._fitting(index) for index in range(_CHECKED)]
        """These stand for all the others in the checks before a run."""
        if not limit_is_chosen:
            self.longest = min(limit, 2 * max(len(encoded.tokens) for encoded in self.first))
        if self.first[0].responses:
            room = 2 * max(encoded.length - len(encoded.tokens) for encoded in self.first)
            self.longest_with_response = self._context = min(context, self.longest + room)

    def __len__(self) -> int:
        return _EPOCH

    def fresh(self, index: int) -> Prompt:
        return self._stored([self.first[index] if index < _CHECKED else self._fitting(index)])[0]

    def prompt_id(self, index: int) -> str:
        return self.fresh(index).id

    def without_media(self) -> Iterator[Prompt]:
        return self._stored(self.first).without_media()

    def digest(self) -> str:
        facts = self._stored(self.first).digest(), [prompt.id for prompt in self.without_media()], self.longest
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def row_without_media(self, index: int) -> Prompt:
        return self.fresh(index)

    def _stored(self, prompts: list[EncodedPrompt]) -> PromptTable:
        table = PromptTable(self.source)
        for encoded in prompts:
            table.append(encoded)
        return table

    def _fitting(self, index: int) -> EncodedPrompt:
        path, lengths = self.source.path, []
        for attempt in range(_ATTEMPTS):
            if (encoded := self._make(index, attempt)) is None:
                continue
            if len(encoded.tokens) <= self.longest and encoded.length <= self._context:
                break
            lengths.append(encoded.length)
        else:
            if not lengths:
                raise InputError(f"{path}: {_ATTEMPTS} rows in a row have nothing to train on.")
            raise InputError(
                f"{path}: {_ATTEMPTS} prompts in a row are longer than {self.longest} tokens. The shortest has "
                f"{min(lengths)}. Raise rollout_max_prompt_len, or choose options that give shorter questions."
            )
        if lengths and not self._warned:
            self._warned = True
            logger.warning(
                "%s: a row of %d tokens was replaced by another, as all overlong ones will be. A prompt may have %d "
                "(rollout_max_prompt_len).",
                *(path, lengths[0], self.longest),
            )
        return encoded
