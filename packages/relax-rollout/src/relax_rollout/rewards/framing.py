"""The text around an answer: thinking blocks, control tokens, stop strings, and the prompt's prefill."""

import re
from collections.abc import Iterable

from relax_rollout.chat.thinking import THINKING_END, THINKING_START, opens_thinking

_CONTROL_TOKEN = re.compile(
    r"<[|\uff5c][^\s<>]{1,40}[|\uff5c]>|<(?:unused|extra_id_|SPECIAL_)\d+>|<end_of_turn>|<turn\|>"
)
_ASSISTANT_HEADER = re.compile(r"assistant[|\uff5c]?[>:\n<]|<(?:start_of_|\|)turn>model|\[/INST\]", re.IGNORECASE)
_PREFILL = re.compile(r"(?:(?:<answer>|\\boxed\{|####|answer\*{0,2}:)[\s*$(]{0,4}){1,2}\Z", re.IGNORECASE)
_PROMPT_TAIL = 2000
_MAX_TOKEN_LENGTH = 16


def with_prefill(prompt: str, response: str) -> str:
    r"""The response less control tokens, after a prefill: the prompt's closing `<answer>`, `\boxed{` or the like."""
    prefill = _PREFILL.search(prompt[-40:])
    response = _CONTROL_TOKEN.sub(" ", THINKING_START.sub("<think>", THINKING_END.sub("</think>", response)))
    return (prefill[0] if prefill else "") + response


def without_stop(response: str, stops: Iterable[str]) -> str:
    """The response up to the stop string that ended it, unless that string closes the answer or the thinking."""
    for stop in stops:
        # The last token may run a little past the string.
        at = response.find(stop, max(0, len(response) - len(stop) - _MAX_TOKEN_LENGTH))
        if at >= 0 and not re.search(r"</(?:answer|think)|\}", stop):
            response = response[:at]
    return response


def after_thinking(text: str) -> str:
    """What follows the last thinking block. Empty if that block is never closed."""
    rest = THINKING_END.split(text)[-1]
    return "" if THINKING_START.search(rest) else rest


def outside_thinking(prompt: str, text: str) -> str:
    """As `after_thinking`, but the block that is never closed may also have been opened by the prompt."""
    is_open = opens_thinking(prompt) and not THINKING_END.search(text)
    return "" if is_open else after_thinking(text)


def after_required_thinking(prompt: str, text: str) -> str:
    """Empty unless the response ends its thinking, or the prompt does, as a template with thinking turned off does.

    A tag in the instructions or in an earlier turn does not count.
    """
    *earlier, own_turn = _ASSISTANT_HEADER.split(prompt[-_PROMPT_TAIL:])
    *closed, rest = THINKING_END.split(own_turn)
    by_prompt = closed and not THINKING_START.search(rest) and (earlier or not _PREFILL.sub("", rest).strip())
    return after_thinking(text) if by_prompt or THINKING_END.search(text) else ""
