"""Settings as a YAML 1.2 file."""

import io
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, StreamMark, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.parser import Parser
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter

from runkit.errors import UsageError
from runkit.layers import Layer
from runkit.secrets import redacted

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000
# A comment, so that a run's config.yaml stays a valid --config file.
FORMAT_PREFIX = "# Run folder format "
# The comment that marks a default repeats its value, so that a line edited by the user counts as chosen.
_NOT_CHOSEN = re.compile(r"^(\w+):.*?  # (default|derived): (.*?)\s*$", re.MULTILINE)
_KEY_LINE = re.compile(r"^(\w+):.*", re.MULTILINE)

# Characters that come with pasted text. They are hard to see, and the parser may fail only several lines later.
_PASTE_ERRORS = {
    r"^ *\t": "is indented with a tab; use spaces",
    r"^ *\xa0|^[^#]*:\xa0": "has a no-break space; type a plain one",
    r"^```": "is a Markdown fence; delete it",
}


class _BoundedParser(Parser):
    """Refuses a document that is too deep, or too large once its aliases are expanded, before it is built."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self._count = 0
        self._open: list[tuple[str | None, int]] = []
        self._sizes: dict[str | None, int] = {}

    def get_event(self) -> events.Event:
        event: events.Event = super().get_event()
        if isinstance(event, events.CollectionStartEvent):
            self._open.append((event.anchor, self._count))
            self._sizes[event.anchor] = MAX_VALUES  # Until it closes, an alias to it would expand without end.
            self._count += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, count_before = self._open.pop()
            self._sizes[anchor] = self._count - count_before
        elif isinstance(event, events.ScalarEvent):
            self._sizes[event.anchor] = 1 + len(event.value) // 100
            self._count += self._sizes[event.anchor]
        elif isinstance(event, events.AliasEvent):
            self._count += self._sizes.get(event.anchor, 1)
        if len(self._open) > MAX_DEPTH:
            raise MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=event.start_mark)
        if self._count > MAX_VALUES:
            raise MarkedYAMLError(problem=f"expands to more than {MAX_VALUES} values", problem_mark=event.start_mark)
        return event


class _Constructor(SafeConstructor):
    """YAML 1.2 has no dates, so a run named 2025-01-31 stays text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> ScalarNode:
        # Only double quotes bring every line break and control character back unchanged.
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if text.isprintable() else '"')


_Representer.add_representer(str, _Representer.represent_text)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Parser = _BoundedParser
    yaml.Constructor = _Constructor
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = MAX_BYTES
    return yaml


def to_yaml(values: Mapping[str, Any]) -> str:
    stream = io.StringIO()
    _yaml().dump(dict(values), stream)
    return stream.getvalue()


def settings_text(values: Mapping[str, Any], *, chosen: Collection[str], derived: Collection[str] = ()) -> str:
    """Every setting, with the chosen ones first and the others marked. Those in `derived` follow from others."""
    values = redacted(values)
    groups: dict[str, dict[str, Any]] = {"chosen": {}, "derived": {}, "default": {}}
    for key, value in values.items():
        groups["chosen" if key in chosen else "derived" if key in derived else "default"][key] = value

    def section(kind: str) -> str:
        text = to_yaml(groups[kind]) if groups[kind] else ""
        if kind == "chosen":
            return text
        return _KEY_LINE.sub(lambda line: f"{line[0]}  # {kind}: {json.dumps(values[line[1]])}", text)

    return "\n".join(map(section, groups))


def read_config(path: str | Path) -> Layer:
    """The settings in a file, with top-level keys in lower case and `-` as `_`."""
    text = _read_text(Path(path))
    try:
        yaml = _yaml()
        root = yaml.compose(text)
        if root is None or root.tag == "tag:yaml.org,2002:null":
            # An empty file is probably a failed copy, and must not silently train with the defaults.
            raise MarkedYAMLError(problem="the file holds no settings", problem_mark=StreamMark(str(path), 0, 0, 0))
        _check_keys(root)
        values = yaml.constructor.construct_document(root)
        return _layer({setting_name(key): value for key, value in values.items()}, str(path), text)
    except MarkedYAMLError as error:
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        line = (error.problem_mark or error.context_mark).line + 1
        raise UsageError(f"{path}, line {line}: {problem}{_likely_cause(text, line)}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}, line {line}: {error.reason}") from None
    except (YAMLError, ValueError, TypeError, KeyError) as error:  # A value that does not fit its tag: `!!int x`.
        raise UsageError(f"{path}: cannot read a value: {error}") from None


def _layer(values: dict[str, Any], origin: str, text: str) -> Layer:
    header = re.match(f"{FORMAT_PREFIX}([0-9]+)", text)
    if not header:
        return Layer(values, origin)
    marks = _NOT_CHOSEN.findall(text)
    kinds = {key: kind for key, kind, stored in marks if json.dumps(values.get(key), default=str) == stored}
    derived = frozenset(key for key, kind in kinds.items() if kind == "derived")
    return Layer(values, origin, defaults=frozenset(kinds), derived=derived, run_format=int(header[1]))


def _likely_cause(text: str, last_line: int) -> str:
    for number, line in enumerate(text.split("\n")[:last_line], start=1):
        for pattern, cause in _PASTE_ERRORS.items():
            if re.search(pattern, line):
                return f" (line {number} {cause})"
    return ""


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{path}: over 1 MiB, which is too large for a config file")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text") from None


def setting_name(key: object) -> str:
    return str(key).lower().replace("-", "_")


def _check_keys(root: Node) -> None:
    if not isinstance(root, MappingNode) or root.tag != "tag:yaml.org,2002:map":
        raise MarkedYAMLError(problem="expected `key: value` lines", problem_mark=root.start_mark)
    first_lines: dict[str, int] = {}
    for key, _ in root.value:
        name = setting_name(key.value)
        if name in first_lines:
            problem = f"duplicate key {key.value}, already set on line {first_lines[name]}"
            raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        first_lines[name] = key.start_mark.line + 1
