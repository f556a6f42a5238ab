"""The public names, signatures, flags and routes, a line each. Running this file writes them to surface.txt.

A method or property is public if that file names it. To add one, put its dotted name on a line and run this.
"""

import dataclasses
import enum
import inspect
import re
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel

from relax_rollout.engines.api import _application
from runkit.schema import FieldType, default_text, flag_name, spell
from swarm_app.serving import ServingConfig

FILE = Path(__file__).with_name("surface.txt")
MODULES = (
    *("relax_app", "relax_core", "relax_backends", "relax_rollout", "relax_dcs"),
    *("swarm_app", "gsp_agents", "gsp_agents.compat", "gsp_buffers", "swarm_sim", "swarm_zmq"),
)
COMMANDS = {"train-llm": "relax_app.TrainConfig", "train-swarm": "swarm_app.SwarmConfig"}
# Users are handed these, and never make one.
HANDED_OUT = (
    "relax_backends.ModelSpec",
    "relax_backends.SglangEngine",
    "relax_rollout.AgentModel",
    "relax_rollout.Data",
)


def surface():
    lines = []
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__):
            lines += described(f"{module.__name__}.{name}", getattr(module, name))
    lines += settings("serve-swarm ", ServingConfig, flags=True)
    return lines + [f"{route.method} {route.resource.canonical}" for route in _application(None, None).router.routes()]


def described(name, thing):
    if not inspect.isclass(thing):
        return [name + (signature(thing) if inspect.isfunction(thing) else "")]
    if issubclass(thing, enum.Enum):
        return [f"{name}.{member.name}" for member in thing]
    if issubclass(thing, BaseException):
        return [f"{name} is a {', '.join(base.__name__ for base in thing.__mro__[1:-2])}"]
    if issubclass(thing, BaseModel):
        command = next((command for command, schema in COMMANDS.items() if schema == name), None)
        return [name, *settings(f"{command} " if command else f"{name}.", thing, flags=bool(command))]
    return [name if name in HANDED_OUT else name + signature(thing), *members(name, thing)]


def members(name, cls):
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for key in sorted(set(re.findall(rf"^{re.escape(name)}\.(\w+)", FILE.read_text(), re.MULTILINE))):
        if callable(member := getattr(cls, key, None)):
            yield f"{name}.{key}{signature(member)}{' async' * inspect.iscoroutinefunction(member)}"
        elif key in fields or hasattr(cls, key):
            yield f"{name}.{key}"


def settings(prefix, schema, flags):
    for key, field in sorted(schema.model_fields.items()):
        kind = FieldType.of(field.annotation)
        choices = "|".join(map(spell, kind.choices or (kind.items or kind).choices))
        yield f"{prefix}{flag_name(key) if flags else key} = {default_text(field) or 'required'} {choices}".strip()


def signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([each for each in parameters if each.name != "self"]))
    return re.sub(r"<[^=,]*>|(?<==)[A-Z]\w+\([^()]*\)", "...", text)  # Such defaults print differently as they grow.


if __name__ == "__main__":
    FILE.write_text("".join(f"{line}\n" for line in surface()))
