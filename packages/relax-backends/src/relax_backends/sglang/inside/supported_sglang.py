"""The release of SGLang whose internals the files in this folder patch."""

import sys
from importlib.metadata import version

SGLANG_VERSION = "0.5.23"


def require() -> None:
    if (found := version("sglang")).partition("+")[0] != SGLANG_VERSION:
        sys.exit(f"{sys.executable} has SGLang {found}, and only {SGLANG_VERSION} is supported. Run: make backends")
