"""MCP's tools and results as the model reads them. OpenEnv's tools have the same form."""

import base64
from collections.abc import Mapping
from typing import Any

from relax_rollout.agents.content import Content, as_content


def tool_schema(name: str, description: str | None, parameters: Mapping[str, Any]) -> dict[str, Any]:
    # Many chat templates read `properties` without checking that it is there.
    function = {"name": name, "description": description or "", "parameters": {"properties": {}, **parameters}}
    return {"type": "function", "function": function}


def result_content(result: Mapping[str, Any], *, images: bool) -> Content:
    """What the model cannot read, such as an image unless it takes `images`, becomes a note that says so."""
    items: list[str | bytes] = []
    for block in result.get("content") or ():
        match block:
            case {"type": "text", "text": str(text)} | {"type": "resource", "resource": {"text": str(text)}}:
                items.append(text)
            case {"type": "image", "data": str(data)} if images:
                items.append(base64.b64decode(data))
            case {"type": "resource_link", "uri": uri}:
                items.append(str(uri))
            case _:
                items.append(f"[{block.get('type')} left out]")
    if not items:
        structured = result.get("structured_content")
        return "" if structured is None else as_content(structured)
    texts = [item for item in items if isinstance(item, str)]
    return as_content("\n".join(texts) if len(texts) == len(items) else items)
