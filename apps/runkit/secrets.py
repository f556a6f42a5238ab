"""Secrets in settings. They reach the code that needs them, and no file, message or tracker.

What is stored has `${NAME}` in a secret's place, and `restored` fills that in from the environment.
"""

import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote

from runkit.errors import UsageError
from runkit.secret_spans import REFERENCE, URL, Span, is_file, is_secret, spans_in_text, spans_in_url

Value = TypeVar("Value")
KeyPath = tuple[str, ...]

MASK = "***"
_ADDRESS_KEY = re.compile(r"(^|_)(urls?|uri|address|endpoint)$", re.IGNORECASE)
_COMMAND_KEY = re.compile(r"(^|_)(command|cmd)$", re.IGNORECASE)
_MAPPING_KEY = re.compile(r"(^|_)headers$|^env$")
# Masking every "test" or "1234" would garble messages, and would tell a reader what the secret is.
_TOO_COMMON = re.compile(r".{0,3}|[A-Za-z]{4,7}|[0-9]{4,7}")
# Where no name marks a value as a secret, a word or a number such as "production" or "0.25" is taken for an option.
_ORDINARY = re.compile(r".{0,5}|[A-Za-z][a-z]{0,11}|[A-Z]{0,8}|[0-9.]{0,9}")
_URL_PATH = re.compile(r"(?:[^/?#]*//)?+[^/?#]*([^?#]*)")

# A config holds only the real values. These record which are secrets, and the `${NAME}` text that each came from.
_secrets: set[str] = set()
_templates: dict[str, str] = {}


def restored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With each `${NAME}` filled in, if the variable is set. From here on `scrubbed` knows these secrets."""
    for name, value in os.environ.items():
        if is_secret(name, value):
            _remember(value)
    return dict(_mapped(settings, _restore))


def require_variables(settings: Mapping[str, Any]) -> None:
    """Refuse settings that `restored` could not complete."""
    problems = [
        f"{key} needs the environment variable{'s' * (len(names) > 1)} {_listed(names)}, as secrets are not "
        f"stored. Set {'them' if len(names) > 1 else 'it'}, or give {key} again."
        for key, value in settings.items()
        if (names := [name for name in variables_in({key: value}) if name not in os.environ])
    ]
    if problems:
        raise UsageError("\n".join(problems))


def redacted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What may be stored: each secret is the `${NAME}` that it came from, or one named after its setting."""
    return dict(_mapped(settings, _redact))


def masked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With `***` for each secret, so that settings which differ only in their secrets are equal."""
    return dict(_mapped(settings, lambda path, text: _with_references(path, _redact(path, text), _mask)))


def variables_in(settings: Mapping[str, Any]) -> list[str]:
    """The environment variables that these settings refer to."""
    names: dict[str, None] = {}

    def note(reference: re.Match[str]) -> str:
        names[reference[1]] = None
        return reference[0]

    _mapped(settings, lambda path, text: _with_references(path, text, note))
    return list(names)


def scrubbed(value: Value) -> Value:
    """Mask known secrets, and anything that looks like one, in a message or a structure of messages."""
    return cast(Value, _mapped(value, lambda _, text: _without_known(_replaced(text, spans_in_text(text), _mask))))


def without_known_secrets(value: Value) -> Value:
    """As `scrubbed`, for a model's or a dataset's text, where something that only looks like a secret must stay."""
    return cast(Value, _mapped(value, lambda _, text: _without_known(text))) if _secrets else value


def print_scrubbed_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """For `sys.excepthook`."""
    sys.stderr.write(scrubbed("".join(traceback.format_exception(kind, error, trace))))


def _mask(found: object) -> str:
    return MASK


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _mapped(value: Any, change: Callable[[KeyPath, str], str], path: KeyPath = ()) -> Any:
    if isinstance(value, str):
        changed = change(path, value)
        return value if changed == value else changed
    if isinstance(value, Mapping):
        return {key: _mapped(inner, change, (*path, str(key))) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(inner, change, (*path, str(index))) for index, inner in enumerate(value))
    return value


def _key(path: KeyPath) -> str:
    return next((part for part in reversed(path) if not part.isdigit()), "")


def _is_address(path: KeyPath, text: str) -> bool:
    return bool(_ADDRESS_KEY.search(_key(path)) or URL.fullmatch(text))


def _is_passed_on(path: KeyPath) -> bool:
    return len(path) > 1 and bool(_MAPPING_KEY.search(path[-2]))


def _spans(path: KeyPath, text: str) -> Iterator[Span]:
    if is_secret(_key(path), text, passed_on=_is_passed_on(path)):
        yield Span(0, len(text), "")
    elif _is_address(path, text):
        yield from spans_in_url(text)
    elif _COMMAND_KEY.search(_key(path)):
        yield from spans_in_text(text)


def _variable(path: KeyPath, part: str = "") -> str:
    return re.sub(r"[^A-Z0-9]+", "_", "_".join([*path, part]).upper()).strip("_")


def _with_references(path: KeyPath, text: str, change: Callable[[re.Match[str]], str]) -> str:
    """`${NAME}` is a reference only where a secret can stand. In a prompt it is text, and in a command the shell's."""
    if _is_passed_on(path) or _is_address(path, text) or is_secret(_key(path), REFERENCE.sub("x", text)):
        return REFERENCE.sub(change, text)
    is_command = _COMMAND_KEY.search(_key(path))

    def change_if_ours(reference: re.Match[str]) -> str:
        if is_command:
            is_ours = reference[1].startswith(f"{_variable(path)}_")
        else:
            is_ours = reference[0] == text and _key(path).lower().endswith("key")
        return change(reference) if is_ours else reference[0]

    return REFERENCE.sub(change_if_ours, text)


def _expanded(path: KeyPath, text: str) -> str:
    def value_of(reference: re.Match[str]) -> str:
        if (value := os.environ.get(reference[1])) is None:
            return reference[0]
        before, after = text[: reference.start()], text[reference.end() :]
        if _is_address(path, text):
            if "?" in before:
                return quote(value, safe="%/:@=,;!$'()*")
            if re.match(r"[^/?#]*@", after):
                return quote(value, safe="%:=,;!$'()*+&")
        return value

    return _with_references(path, text, value_of)


def _restore(path: KeyPath, text: str) -> str:
    real = _expanded(path, text)
    for span in _spans(path, real):
        _remember(real[span.start : span.end])
    if real != text:
        _templates[real] = text
        for value in _substituted(path, text, real):
            if not (_ORDINARY.fullmatch(value) or is_file(value)):
                _remember(value)
    return real


def _substituted(path: KeyPath, template: str, real: str) -> list[str]:
    """What the environment put into a header, a server's variable or a URL's path."""
    values = [os.environ.get(name, "") for name in REFERENCE.findall(template)]
    url_path = found[1] if _is_address(path, real) and (found := _URL_PATH.match(real)) else ""
    # One variable may hold the whole URL.
    segments = [segment for segment in url_path.split("/") if segment not in template]
    return segments + [value for value in values if _is_passed_on(path) or value in url_path]


def _redact(path: KeyPath, text: str) -> str:
    if (template := _templates.get(text)) and _expanded(path, template) == text:
        text = template
    names: dict[str, str] = {}

    def reference(span: Span) -> str:
        secret, name = text[span.start : span.end], _variable(path, span.name)
        _remember(secret)
        if names.setdefault(name, secret) != secret:
            names[name := f"{name}_{len(names) + 1}"] = secret
        return f"${{{name}}}"

    return _replaced(text, _spans(path, text), reference)


def _replaced(text: str, spans: Iterator[Span], replacement: Callable[[Span], str]) -> str:
    pieces, position = [], 0
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if span.start >= position:
            pieces += [text[position : span.start], replacement(span)]
            position = span.end
    return "".join([*pieces, text[position:]])


def _remember(secret: str) -> None:
    spellings = {secret, unquote(secret), quote(unquote(secret), safe=""), secret.removeprefix("Bearer ")}
    _secrets.update(each for each in spellings if not _TOO_COMMON.fullmatch(each))


def _without_known(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        if secret in text:
            # Match a secret made of letters only as a whole word, because it may also be part of another name.
            text = re.sub(rf"\b{secret}\b", MASK, text) if secret.isalpha() else text.replace(secret, MASK)
    return text
