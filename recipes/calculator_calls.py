"""A call syntax short enough for a small model: calculator(12 + 30)."""

import re

_CALL = re.compile(r"\bcalculator\((.*)\)")


def parse(text: str) -> tuple[str, list[dict]]:
    calls = [{"name": "calculator", "arguments": {"expression": expression}} for expression in _CALL.findall(text)]
    return _CALL.sub("", text).strip(), calls
