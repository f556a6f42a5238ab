"""Equivalent forms of a conversation, for templates that drop or refuse it as it is.

Each takes a `Chat` and returns one, and loses nothing that the model would have read.
"""

import json
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from relax_core import Message

_SYSTEM = ("system", "developer")
HOW_TO_CALL = 'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>.'


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Mapping[str, Any]]
    calls_are_text: bool = False
    """The template has no syntax for tool calls, so the model must be told one."""


Fallback = Callable[[Chat], Chat]


def function_of(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a tool or a call that has its name, with or without OpenAI's wrapper."""
    function: Mapping[str, Any] = entry.get("function", entry)
    return function


def calls_of(message: Message) -> list[Mapping[str, Any]]:
    return list(message.get("tool_calls") or ())


def parts_of(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def fill_in_fields(chat: Chat) -> Chat:
    """Give tools, calls and results all of OpenAI's fields, as some templates fail on a missing one."""
    messages: list[Message] = []
    waiting: list[dict[str, Any]] = []
    for index, message in enumerate(chat.messages):
        if calls := calls_of(message):
            # Mistral's templates refuse an id that is not nine characters long.
            waiting = [{**call, "new_id": f"c{index:05}{number:03}"} for number, call in enumerate(calls)]
            whole = [{"id": call["new_id"], "type": "function", "function": _complete_call(call)} for call in waiting]
            message = {**message, "tool_calls": whole}
        elif message["role"] == "tool" and waiting:
            waiting.remove(call := _matching_call(message, waiting))
            message = {"name": function_of(call)["name"], **message, "tool_call_id": call["new_id"]}
        messages.append(message)
    return chat._replace(messages=messages, tools=[_complete_tool(function_of(tool)) for tool in chat.tools])


def merge_leading_system(chat: Chat) -> Chat:
    system = _leading_system(chat)
    if len(system) < 2:
        return chat
    merged = {"role": "system", "content": _joined(*(message["content"] for message in system))}
    return chat._replace(messages=[merged, *chat.messages[len(system) :]])


def later_system_as_user(chat: Chat) -> Chat:
    """The message stays where it is, so that the turns before it render the same."""
    system = _leading_system(chat)
    later = chat.messages[len(system) :]
    later = [{"role": "user", "content": each["content"]} if each["role"] in _SYSTEM else each for each in later]
    return chat._replace(messages=[*system, *later])


def orphan_results_as_user(chat: Chat) -> Chat:
    """For tool results that follow no call, as when the model's call could not be parsed."""
    messages: list[Message] = []
    called = False
    for message in chat.messages:
        if message["role"] != "tool":
            called = bool(calls_of(message))
        messages.append(_result_as_user(message) if message["role"] == "tool" and not called else message)
    return chat._replace(messages=messages)


def one_call_per_turn(chat: Chat) -> Chat:
    messages: list[Message] = []
    waiting: list[Mapping[str, Any]] = []
    for message in chat.messages:
        if message["role"] != "tool":
            messages += map(_call_message, waiting)
            calls = calls_of(message)
            waiting, first = calls[1:], calls[:1]
            message = {**message, "tool_calls": first} if waiting else message
        elif waiting and messages[-1]["role"] == "tool":
            waiting.remove(call := _matching_call(message, waiting))
            messages.append(_call_message(call))
        elif waiting and (call := _matching_call(message, [*first, *waiting])) is not first[0]:
            # The results come in another order than the calls.
            messages[-1] = {**messages[-1], "tool_calls": [call]}
            waiting = [*first, *(other for other in waiting if other is not call)]
        messages.append(message)
    return chat._replace(messages=[*messages, *map(_call_message, waiting)])


def text_before_calls(chat: Chat) -> Chat:
    messages: list[Message] = []
    for message in chat.messages:
        if calls_of(message) and message["content"]:
            messages += [{"role": message["role"], "content": message["content"]}, {**message, "content": ""}]
        else:
            messages.append(message)
    return chat._replace(messages=messages)


def text_before_results(chat: Chat) -> Chat:
    """For templates that show the text beside a call after its result, and then close the assistant's turn."""
    messages: list[Message] = []
    for message in chat.messages:
        if calls_of(message) and message["content"]:
            said = {key: value for key, value in message.items() if key != "tool_calls"}
            messages += [said, {"role": message["role"], "content": "", "tool_calls": calls_of(message)}]
        else:
            messages.append(message)
    return chat._replace(messages=messages)


def tools_in_system(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    lines = ["You can call these tools:", *(to_json(function_of(tool)) for tool in chat.tools)]
    text = "\n".join([*lines, HOW_TO_CALL] if chat.calls_are_text else lines)
    first, *rest = chat.messages
    if first["role"] in _SYSTEM:
        return chat._replace(messages=[{**first, "content": _joined(first["content"], text)}, *rest], tools=[])
    return chat._replace(messages=[{"role": "system", "content": text}, first, *rest], tools=[])


def calls_as_text(chat: Chat) -> Chat:
    """In the Hermes syntax, which the default parser reads back."""
    messages: list[Message] = []
    for message in chat.messages:
        if calls := calls_of(message):
            text = "\n".join(f"<tool_call>{to_json(_complete_call(call))}</tool_call>" for call in calls)
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            message = rest | {"content": _joined(message["content"], text)}
        messages.append(message)
    return chat._replace(messages=messages)


def results_as_user(chat: Chat) -> Chat:
    return chat._replace(messages=[_result_as_user(m) if m["role"] == "tool" else m for m in chat.messages])


def system_as_user(chat: Chat) -> Chat:
    if not (system := _leading_system(chat)):
        return chat
    folded = chat.messages[: len(system) + 1]
    folded = folded if folded[-1]["role"] == "user" else system
    first = {"role": "user", "content": _joined(*(message["content"] for message in folded))}
    return chat._replace(messages=[first, *chat.messages[len(folded) :]])


def merge_adjacent(chat: Chat) -> Chat:
    """For templates in which the user and the assistant must alternate."""
    messages: list[Message] = []
    for message in chat.messages:
        if messages and messages[-1]["role"] == message["role"] != "tool":
            before = messages.pop()
            calls = {"tool_calls": both} if (both := calls_of(before) + calls_of(message)) else {}
            message = {**before, **message, **calls, "content": _joined(before["content"], message["content"])}
        messages.append(message)
    return chat._replace(messages=messages)


def user_speaks_first(chat: Chat) -> Chat:
    system = _leading_system(chat)
    rest = chat.messages[len(system) :]
    if rest and rest[0]["role"] == "user":
        return chat
    return chat._replace(messages=[*system, {"role": "user", "content": ""}, *rest])


FALLBACKS: dict[Fallback, str] = {
    fill_in_fields: "tools, calls and results are given all of OpenAI's fields",
    merge_leading_system: "the opening system messages are joined",
    later_system_as_user: "a system message after the start is shown as the user's",
    orphan_results_as_user: "a tool's result that follows no call is shown as the user's",
    one_call_per_turn: "each tool call gets a turn of its own",
    text_before_calls: "the text beside a tool call gets a turn of its own",
    tools_in_system: "tool schemas are written into the system message",
    calls_as_text: "tool calls are written into the assistant's text",
    results_as_user: "tools' results are shown as the user's",
    system_as_user: "the system message opens the user's first turn",
    merge_adjacent: "messages of one role in a row are joined",
    user_speaks_first: "an empty turn of the user's comes first",
}
"""In the order in which they apply, with what the log says of each."""


def _leading_system(chat: Chat) -> list[Message]:
    return list(takewhile(lambda message: message["role"] in _SYSTEM, chat.messages))


def _matching_call(result: Message, waiting: list[Any]) -> Any:
    """The call with the result's id, or else with its name, or else the first."""
    by_id = (call for call in waiting if call.get("id") and call["id"] == result.get("tool_call_id"))
    by_name = (call for call in waiting if function_of(call)["name"] == result.get("name"))
    return next(by_id, None) or next(by_name, waiting[0])


def _complete_tool(function: Mapping[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    described = {**function, "description": function.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": described}


def _complete_call(call: Mapping[str, Any]) -> dict[str, Any]:
    return {"name": function_of(call)["name"], "arguments": function_of(call).get("arguments", {})}


def _call_message(call: Mapping[str, Any]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _result_as_user(message: Message) -> Message:
    return {"role": "user", "content": _joined("<tool_response>", message["content"], "</tool_response>", gap="\n")}


def _joined(*contents: Any, gap: str = "\n\n") -> Any:
    """Join message contents. The result is a list of parts if any of them is one, and otherwise a text."""
    present = [content for content in contents if content]
    if all(isinstance(content, str) for content in present):
        return gap.join(present)
    pieces = [piece for content in present for piece in (gap, content)][1:]
    return [part for piece in pieces for part in parts_of(piece)]


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
