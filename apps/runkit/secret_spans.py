"""Where the secrets are in a URL, a command or a message."""

import os.path
import re
from collections.abc import Iterator
from typing import NamedTuple

REFERENCE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
URL = re.compile(r"\b[A-Za-z][A-Za-z0-9+.-]{0,20}://\S+")

_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credentials?|authorization|cookie|token|(^|_)(pass|auth)"
    r"|(api|access|secret|private|auth|admin|license|subscription|wandb|openai)_?key)$"
)
_PASSED_ON_NAME = re.compile(r"(^|_)(pat|key)$")
_VOCABULARY_NAME = re.compile(r"(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|image|video|audio|stop|start|end|per)_?token$")
_SECRET_PARAMETER = re.compile(r"key|token|secret|pass|pwd|auth|sig|cred|code|session|jwt", re.IGNORECASE)
_OPTION_NAME = re.compile(r"model|task|dataset|split|format|mode|lang(uage)?|(api[-_])?version", re.IGNORECASE)
_PLAIN_PARAMETER = re.compile(r".{0,7}|[a-z_-]{8,15}")
_RANDOM = re.compile(r"(?=(?:[^0-9]*[0-9]){3})(?=.*[A-Za-z0-9]{16})[\w+/=-]{20,200}|[0-9a-f-]{32,}")
_LONGEST_USER_NAME = 15

# The second form is a password with an unescaped / ? or #. That URL is refused, and must not be shown either.
_USER_INFO = re.compile(r"(?:[^/]*//)?+([^/?#]*|[^/?#:\[]*:(?![0-9]+[/?#]).*?)@")
_PARAMETER = re.compile(r"[?&#](?:([^=&#?]*)=)?([^&#]*)")
_VALUE = r"""(?:"(?P<double>[^"\n]*)"|'(?P<single>[^'\n]*)'|(?P<bare>[^\s"'&]+))"""
_NAMED_VALUES = [
    re.compile(rf"(?<![\w-])(?P<name>[\w-]+)=(?={_VALUE})"),
    re.compile(rf"""(?<![\w-])(?P<name>[\w-]+)["']: *(?=["'])(?={_VALUE})"""),
    # Skip a flag that is followed by an English word or a placeholder, because our messages name flags too.
    re.compile(rf"(?<![\w-])--(?P<name>[\w-]+) +(?!-|(?:[a-z]{{1,5}}|[A-Z]{{1,5}})\b[ .,])(?={_VALUE})"),
    re.compile(rf"(?P<name>Authorization): *(?:Bearer|Basic) +(?={_VALUE})", re.IGNORECASE),
    re.compile(rf"(?P<name>X-[\w-]+): *(?={_VALUE})", re.IGNORECASE),
]


class Span(NamedTuple):
    start: int
    end: int
    name: str
    """What the secret is called there, such as "password"."""


def is_secret(name: str, value: str, *, passed_on: bool = False) -> bool:
    """Whether a value under this name is a secret. `label_key` (a column) and `eos_token` (a token) are not.

    A header or a variable that is `passed_on` to a server names no column, so there any key is one.
    """
    name = name.lower().replace("-", "_")
    if not _is_literal(value) or re.fullmatch(r"<.*>|\[.*\]", value) or _VOCABULARY_NAME.search(name):
        return False
    is_named = _SECRET_NAME.search(name) or (name.endswith("key") and _RANDOM.fullmatch(value))
    return bool(is_named or (passed_on and _PASSED_ON_NAME.search(name))) and not is_file(value)


def is_file(value: str) -> bool:
    return "/" in value and os.path.exists(value)  # noqa: PTH110  Path.exists raises on a long name.


def spans_in_url(url: str, offset: int = 0) -> Iterator[Span]:
    """The URL's password, a token given as the user name, and each query value that is not plainly an option."""
    found, position = [], 0
    if login := _USER_INFO.match(url):
        user, _, password = login[1].partition(":")
        start, position = login.start(1), login.end()
        if not password or len(user) > _LONGEST_USER_NAME:
            found.append(Span(start, start + len(user), "user"))
        found.append(Span(login.end(1) - len(password), login.end(1), "password"))
    query = re.compile("[?#]").search(url, position)
    for parameter in _PARAMETER.finditer(url, query.start() if query else len(url)):
        name = parameter[1] or "query"
        if _SECRET_PARAMETER.search(name) or not (
            _OPTION_NAME.fullmatch(name) or _PLAIN_PARAMETER.fullmatch(parameter[2])
        ):
            found.append(Span(*parameter.span(2), name))
    for start, end, name in found:
        if _is_literal(url[start:end]):
            yield Span(offset + start, offset + end, name)


def spans_in_text(text: str) -> Iterator[Span]:
    """Secrets in URLs, `NAME=VALUE`, `--name VALUE`, `"name": "VALUE"` and HTTP headers. The spans may overlap."""
    for url in URL.finditer(text):
        yield from spans_in_url(url[0].rstrip("\"'.,:;)]>"), url.start())
    for pattern in _NAMED_VALUES:
        for found in pattern.finditer(text):
            group = next(group for group in ("double", "single", "bare") if found[group] is not None)
            if is_secret(found["name"], found[group]) and not found[group].startswith("$"):
                yield Span(*found.span(group), found["name"])


def _is_literal(value: str) -> bool:
    return bool(value.strip("*.,)")) and not REFERENCE.search(value)
