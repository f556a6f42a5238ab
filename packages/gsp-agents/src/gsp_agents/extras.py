"""Optional libraries."""

from importlib import import_module
from typing import Any


def require(module: str, *, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        command = f'pip install ./packages/gsp-buffers "./packages/gsp-agents[{extra}]"'
        raise ModuleNotFoundError(f"{error.name} is not installed. In the repository, run: {command}") from None
