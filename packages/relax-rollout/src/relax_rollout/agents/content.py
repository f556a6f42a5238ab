"""Message content: a text, or a list of parts in which a media file is `{"type": kind, "file": bytes}`."""

import base64
import io
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from relax_core import MediaKind, Message, Prompt
from relax_rollout.chat.fallbacks import function_of, parts_of

Content = str | list[dict[str, Any]]
MediaItem = tuple[MediaKind, bytes]


def as_content(value: object) -> Content:
    """Convert what a tool or an environment returned. An image is a Pillow image or bytes, alone or in a list."""
    items = value if isinstance(value, list | tuple) else [value]
    if not any(map(_is_image, items)):
        return _as_text(value)
    return [
        {"type": "image", "file": _as_file(item)} if _is_image(item) else {"type": "text", "text": _as_text(item)}
        for item in items
    ]


def as_message(given: Mapping[str, Any]) -> Message:
    """A message that an environment wrote, perhaps as OpenAI's API has them."""
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content", "")
    if isinstance(content, list) and content and all(map(_is_part, content)):
        message["content"] = [_part(part) for part in content]
    else:
        message["content"] = as_content(content)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(_tool_call, calls))
    return message


def _tool_call(given: Mapping[str, Any]) -> dict[str, Any]:
    """Normalize a tool call. JSON text for its arguments is parsed, since templates expect an object."""
    function = function_of(given)
    if isinstance(arguments := function.get("arguments") or {}, str):
        with suppress(ValueError, RecursionError):
            arguments = decoded if isinstance(decoded := json.loads(arguments), dict) else arguments
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": given["id"], **call} if given.get("id") else call


def text_of(content: Content) -> str:
    return "".join(part["text"] if part["type"] == "text" else f"<{part['type']}>" for part in parts_of(content))


def files_of(messages: Sequence[Message]) -> list[MediaItem]:
    parts = (part for message in messages for part in parts_of(message["content"]))
    return [(part["type"], part["file"]) for part in parts if "file" in part]


def prompt_messages(prompt: Prompt) -> list[Message]:
    """The prompt's messages, with their files in them."""
    files = (item.file for item in prompt.media)
    return [{**message, "content": _with_files(message["content"], files)} for message in prompt.messages]


def _with_files(content: Content, files: Iterator[bytes]) -> Content:
    if isinstance(content, str):
        return content
    return [part if part["type"] == "text" else {"type": part["type"], "file": next(files)} for part in content]


def _is_part(value: object) -> bool:
    match value:
        case {"type": "text", "text": str()} | {"type": "image_url", "image_url": {"url": str()}}:
            return True
        case {"type": "image", "image": image}:
            return _is_image(image)
    return False


def _part(part: Mapping[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        return {"type": "text", "text": _as_text(part["text"])}
    file = _as_file(part["image"]) if part["type"] == "image" else decode_data_url(part["image_url"]["url"])
    return {"type": "image", "file": file}


def decode_data_url(url: str) -> bytes:
    if not url.startswith("data:") or ";base64," not in url:
        raise ValueError("send the image as a base64 data: URL, as nothing is fetched")
    return base64.b64decode(url.partition(",")[2])


def _is_image(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")  # If Pillow is not imported, the value cannot be one of its images.
    return isinstance(value, bytes) or (pillow is not None and isinstance(value, pillow.Image))


def _as_file(image: Any) -> bytes:
    if isinstance(image, bytes):
        return image
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _as_text(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list | tuple) else str(value)
    return text.encode(errors="replace").decode()  # Replace lone surrogates, which tokenizers refuse.
