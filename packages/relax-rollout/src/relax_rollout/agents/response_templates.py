"""Each model family's syntax for tool calls and thinking, as fields of transformers' response templates.

The two are declared apart and combined, since families mix them: Qwen3 and GLM think alike and call differently.
Patterns are for the `regex` module, and `.` matches a newline.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from relax_rollout.chat.thinking import THINKING_TAGS

Fields = Mapping[str, Mapping[str, Any]]
ResponseTemplate = Mapping[str, Any]


# Names and headers have a bounded length, so that a reply which repeats itself is still quick to search.
_NAME = r"(?P<name>[^\s<>\[\]{}]{1,128}+)"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_WHOLE = {"type": "function", "function": "{content}"}


class CallSyntax(NamedTuple):
    marker: str
    """Matches the start of a call. A match that no field consumes is a malformed call."""
    fields: Fields


def _calls(opening: str, closing: str, content: str = "json", **options: Any) -> dict[str, Any]:
    field = {"open_pattern": opening, "close_pattern": closing, "content": content, "transform": _NAMED}
    return field | {"repeats": True} | options


def _tagged_calls(opening: str, argument: str, closing: str) -> dict[str, Any]:
    """Calls with a tag for each argument, whose value is text until the tool's schema gives it a type."""
    # xml-inline skips what it cannot match, so a call opens only if all of it is well formed. It would otherwise run
    # with an argument missing.
    unnamed = re.sub(r"\?P<\w+>", "?:", argument)
    whole = rf"{opening}(?=(?>\s*{unnamed})*+\s*{closing})"
    # The closing tag may also be part of a value, so the call ends where the next argument would start.
    after_arguments = rf"\G(?>\s*{unnamed})*+\K\s*{closing}"
    return _calls(whole, after_arguments, "xml-inline", content_args={"tag_pattern": argument})


def _dropped(pattern: str) -> dict[str, Any]:
    """A field for markers that belong to neither the content nor a call."""
    return {"open_pattern": pattern, "close_pattern": ""}


_END_OF_HEADER = r"[^<]{0,160}+(?:<\|constrain\|>\w+\s*)?<\|message\|>"
_MISTRAL_CALLS = r"\[TOOL_CALLS\]"
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>".format

CALL_SYNTAXES = {
    "hermes": CallSyntax(
        "<tool_call>",
        {"tool_calls": _calls("<tool_call>(?=.*</tool_call>)", r"(?<=\}\s*)</tool_call>", transform=_WHOLE)},
    ),
    "qwen3_coder": CallSyntax(
        "<tool_call>|<function=",
        {
            # Qwen3-Coder sometimes leaves out the outer tag.
            "tool_calls": _tagged_calls(
                rf"(?:<tool_call>\s*)?<function={_NAME}>",
                r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!\n<parameter=).)*?)\n?</parameter>",
                r"</function>(?:\s*</tool_call>)?",
            )
        },
    ),
    "glm45": CallSyntax(
        "<tool_call>",
        {
            "tool_calls": _tagged_calls(
                rf"<tool_call>\s*{_NAME}",
                r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>",
                "</tool_call>",
            )
        },
    ),
    "gpt-oss": CallSyntax(
        r"\bto=[^\n]{0,200}<\|message\|>|<\|channel\|>\w+\s+to=",
        {
            # The template names the recipient before the channel, and the model usually after it. Two patterns that
            # start with a literal are searched for much faster than one that starts with either.
            "tool_calls": _calls(
                rf"to=(?:functions\.)?{_NAME}\s*(?:<\|channel\|>)?{_END_OF_HEADER}", r"<\|call\|>|<\|end\|>"
            ),
            "channel": _dropped(rf"<\|channel\|>\w+\s*(?=to={_END_OF_HEADER})"),
        },
    ),
    "gemma4": CallSyntax(
        r"<\|tool_call>",
        {
            "tool_calls": _calls(
                rf"<\|tool_call>call:{_NAME}",
                r"<tool_call\|>",
                content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            )
        },
    ),
    "mistral": CallSyntax(
        _MISTRAL_CALLS,
        {"tool_calls": _calls(rf"{_MISTRAL_CALLS}\s*{_NAME}\[ARGS\]", f"(?={_MISTRAL_CALLS})")},
    ),
    "mistral_v11": CallSyntax(
        _MISTRAL_CALLS,
        {
            "tool_calls": _calls(
                rf"{_MISTRAL_CALLS}\s*{_NAME}\[CALL_ID\](?P<id>\w+)\[ARGS\]",
                f"(?={_MISTRAL_CALLS})",
                transform=_NAMED | {"id": "{id}"},
            )
        },
    ),
    "mistral_v3": CallSyntax(
        _MISTRAL_CALLS,
        {"tool_calls": _calls(rf"{_MISTRAL_CALLS}(?=\s*\[)", f"(?={_MISTRAL_CALLS})", transform="{content}")},
    ),
    # No content parser reads calls on lines of their own, so this field stays text for `tool_parsers` to finish.
    "olmo3": CallSyntax(
        "<function_calls>", {"tool_calls": _calls("<function_calls>", "</function_calls>", "text", transform=None)}
    ),
    "lfm2": CallSyntax(
        r"<\|tool_call_start\|>",
        {
            "tool_calls": _calls(
                r"<\|tool_call_start\|>",
                r"<\|tool_call_end\|>",
                "python-call-list",
                transform={"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
                transform_each=True,
            )
        },
    ),
    "deepseekv3": CallSyntax(
        _DEEPSEEK("call\u2581begin"),
        {
            # V3 and R1 put the arguments in a code fence, and V3.1 does not.
            "tool_calls": _calls(
                _DEEPSEEK("call\u2581begin")
                + rf"(?:function{_DEEPSEEK('sep')}{_NAME}\s*```json|{_NAME}{_DEEPSEEK('sep')})",
                r"(?:```\s*)?" + _DEEPSEEK("call\u2581end"),
            ),
            "call_list": _dropped(_DEEPSEEK("calls\u2581(?:begin|end)")),
        },
    ),
    # The whole reply is the call. JSON that lacks these keys is an answer.
    "llama3": CallSyntax(
        "(?!)",
        {
            "tool_calls": _calls(
                r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{)(?=.*"name")(?=.*"(?:parameters|arguments)")',
                r"\Z",
                transform=_WHOLE,
            )
        },
    ),
}

THINKING_SYNTAXES = (*THINKING_TAGS, "<|channel|>analysis")
"""Each is named by the marker that opens it."""


def response_template(thinking: str | None, calls: CallSyntax | None) -> ResponseTemplate:
    """With None for either, that part of a reply stays in its content."""
    content = {"content_args": {"strip": False}, "repeats": True, "join": ""}
    fields = {"content": content, **(calls.fields if calls else {})}
    if thinking:
        fields |= _thinking_fields(thinking, calls)
    # Of the prompt, only a thinking tag that it leaves open belongs to the reply.
    prefill = rf"(?={re.escape(thinking)}\s*\Z)|" if thinking else ""
    return {"start_anchor_pattern": rf"\A.+?(?:{prefill}\Z)", "fields": fields}


def _thinking_fields(start: str, calls: CallSyntax | None) -> Fields:
    thought = {"repeats": True, "join": "\n"}
    if start not in THINKING_TAGS:
        channel = {
            "open": f"{start}<|message|>",
            "close_pattern": r"<\|end\|>|(?=<\|start\|>|<\|channel\|>)",
        }
        headers = rf"<\|start\|>assistant|<\|end\|>|<\|channel\|>(?:final|commentary)(?!\s*to=){_END_OF_HEADER}"
        return {"reasoning_content": thought | channel, "header": _dropped(headers)}
    start, end = re.escape(start), re.escape(THINKING_TAGS[start])
    # A model may go from its thinking straight to a call. A call in thinking that does close is only a thought.
    closing = rf"{end}|(?={calls.marker})(?!.*{end})" if calls else end
    return {
        "reasoning_content": thought | {"open_pattern": rf"\A\s*{start}|{start}(?=.*{end})", "close_pattern": closing}
    }
