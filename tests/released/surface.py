"""The public surface: the names, signatures, flags and routes that the user docs show, one a line in surface.txt.

Running this file refreshes those lines, and adds the flags, routes and imported names that the docs have gained. To
add any other name, such as a method, first put its dotted name on a line of its own.
"""

import dataclasses
import enum
import inspect
import re
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel

from relax_app import TrainConfig
from relax_rollout.engines.api import _application
from runkit.schema import FieldType, default_text, flag_name, spell
from swarm_app import SwarmConfig
from swarm_app.serving import ServingConfig

FILE = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[2]
MODULES = (
    *("relax_app", "relax_core", "relax_backends", "relax_rollout", "relax_dcs"),
    *("swarm_app", "gsp_agents", "gsp_agents.compat", "gsp_buffers", "swarm_sim", "swarm_zmq"),
)
COMMANDS = {"train-llm": TrainConfig, "train-swarm": SwarmConfig, "serve-swarm": ServingConfig}
# Users receive these and never construct one, so their constructors are internal.
NOT_CONSTRUCTED = (
    *("Controller", "RoleContext", "RunState", "EngineContext", "ModelSpec", "Models", "SglangEngine"),
    *("AgentModel", "Data"),
)
# The docs show calls, `with` and `len()`, and not the methods behind them.
SPECIAL_METHODS = {"__call__", "__enter__", "__len__"}


def listed():
    """The lines of surface.txt, each under the name, flag or route with which it starts."""
    return {re.sub(r"(\(| = | is a ).*", "", line): line for line in FILE.read_text().splitlines()}


def in_code():
    """The line of everything that could be listed."""
    lines = {}
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__):
            lines |= described(f"{module.__name__}.{name}", getattr(module, name))
    for command, schema in COMMANDS.items():
        lines |= {f"{command} {flag_name(key)}": setting(field) for key, field in sorted(schema.model_fields.items())}
    routes = [route for route in _application(None, None).router.routes() if route.method != "HEAD"]
    lines |= {f"{route.method} {route.resource.canonical}": "" for route in routes}
    return {name: name + rest for name, rest in lines.items()}


def described(name, thing):
    if not inspect.isclass(thing):
        return {name: signature(thing) if inspect.isfunction(thing) else ""}
    if issubclass(thing, enum.Enum):
        return dict.fromkeys([name, *(f"{name}.{member.name}" for member in thing)], "")
    if issubclass(thing, BaseException):
        return {name: f" is a {', '.join(base.__name__ for base in thing.__mro__[1:-2])}"}
    lines = {name: "" if issubclass(thing, BaseModel) or thing.__name__ in NOT_CONSTRUCTED else signature(thing)}
    if issubclass(thing, BaseModel):
        lines |= {f"{name}.{key}": setting(field) for key, field in sorted(thing.model_fields.items())}
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    for key in sorted(key for key in {*dir(thing), *fields} if key in SPECIAL_METHODS or not key.startswith("_")):
        member = getattr(thing, key, None)
        lines[f"{name}.{key}"] = signature(member) if inspect.isfunction(member) or inspect.ismethod(member) else ""
    return lines


def setting(field):
    kind = FieldType.of(field.annotation)
    choices = "|".join(map(spell, kind.choices or (kind.items or kind).choices))
    return f" = {default_text(field) or 'required'} {choices}".rstrip()


def signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([each for each in parameters if each.name != "self"]))
    text = re.sub(r"<[^=,]*>|(?<==)[A-Z]\w+\([^()]*\)", "...", text)  # Such defaults print differently as they grow.
    return text + " async" * inspect.iscoroutinefunction(function)


def code_in_docs():
    """The examples, and the code blocks and spans of every page that is written for users."""
    examples = [*ROOT.glob("examples/**/*.py"), *ROOT.glob("packages/*/example.py")]
    pages = {ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/README.md")}
    pages -= {ROOT / "docs/architecture.md", ROOT / "docs/contributing.md"}
    spans = [span for page in pages for span in re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL)]
    return "\n".join([*spans, *map(Path.read_text, examples)])


def absent_from_docs(names):
    """Those whose last word the docs lack. A setting may appear as a flag or as a key."""
    words = set(re.findall(r"\w+", code_in_docs().replace("--", " ").replace("-", "_"))) | SPECIAL_METHODS
    last_words = {name: re.findall(r"\w[\w-]*", re.sub(r"\{\w+\}", "", name))[-1] for name in names}
    return {name for name, word in last_words.items() if word.replace("-", "_") not in words}


def must_be_listed(names):
    """Of these names: the flags, the routes, and those that the docs import."""
    imports = re.findall(r"^ *from ([\w.]+) import (\([^)]+|.+)", code_in_docs(), re.MULTILINE)
    imported = {f"{module}.{name}" for module, text in imports for name in re.findall(r"\w+", text)}
    return {name for name in names if " " in name or name in imported}


if __name__ == "__main__":
    lines = in_code()
    # A listed name that the code has lost keeps its line, so that only an edit by hand can withdraw a promise.
    wanted = listed().keys() | must_be_listed(lines)
    lines |= {name: line for name, line in listed().items() if name not in lines}
    FILE.write_text("".join(f"{line}\n" for name, line in lines.items() if name in wanted))
