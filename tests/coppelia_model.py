"""The `sim.*` functions of the stand-in for CoppeliaSim, with the arguments that release 4.10 takes.

Wheels roll without slip and nothing collides. Motion and readings follow from the objects' frames and sizes alone, so
a joint or a sensor that is built the wrong way round shows.
"""

import copy
import functools
import inspect
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from lupa.lua54 import LuaError, LuaRuntime, lua_type

WORLD, ALL, SCENE = -1, -2, -12
STOPPED, PAUSED, RUNNING = 0, 8, 17
# The other values are not CoppeliaSim's, so a client has to ask for them.
KINDS = {
    "primitiveshape": ["cuboid", "cylinder"],
    "joint": ["revolute"],
    "jointmode": ["dynamic"],
    "jointdynctrl": ["free", "velocity"],
    "proximitysensor": ["ray"],
    "scripttype": ["simulation"],
    "sceneobject": ["shape", "joint", "dummy", "proximitysensor", "script"],
}
NAMED = dict(enumerate((f"{family}_{kind}" for family in KINDS for kind in KINDS[family]), start=500))
CONSTANTS = {name: value for value, name in NAMED.items()}
CONSTANTS |= {"handle_world": WORLD, "handle_all": ALL, "handle_scene": SCENE, "simulation_stopped": STOPPED}
PROPERTIES = {
    "shape": {
        "dynamic": False,
        "respondable": False,
        "detectable": True,
        "respondableMask": 0xFFFF,
        "bullet.friction": 0.71,
        "bullet.frictionOld": 0.71,
    },
    "joint": {"dynCtrlMode": CONSTANTS["jointdynctrl_free"]},
}


class Refusal(Exception):
    pass


@dataclass(eq=False)
class Object:
    kind: str
    alias: str
    details: dict
    parent: "Object | None" = None
    local: np.ndarray = field(default_factory=lambda: np.eye(4))

    @property
    def frame(self):
        return self.parent.frame @ self.local if self.parent else self.local

    @frame.setter
    def frame(self, frame):
        self.local = np.linalg.inv(self.parent.frame) @ frame if self.parent else frame

    @property
    def pose(self):
        frame = self.frame
        return frame[0, 3], frame[1, 3], math.atan2(frame[1, 0], frame[0, 0])

    @property
    def aliases(self):
        return [*(self.parent.aliases if self.parent else []), self.alias]

    def is_under(self, others):
        return self.parent in others or bool(self.parent and self.parent.is_under(others))


def turned(frame, angle):
    cos, sin = math.cos(angle), math.sin(angle)
    result = frame.copy()
    result[:2, :3] = np.array([[cos, -sin], [sin, cos]]) @ frame[:2, :3]
    return result


class Model:
    """Methods in camel case are the API. `invoke` holds their arguments to the annotations."""

    def __init__(self):
        self.objects, self.handles_given = {}, 10
        self.properties = {"timeStep": 0.05}
        self.state, self.time, self.steps = STOPPED, 0.0, 0
        self._passes_to_stop = self._initial = self._outlines = None
        self._scripts = {}

    def __getitem__(self, path):
        return self.objects[self.getObject(path)]

    def invoke(self, name, arguments):
        function = getattr(self, name)
        try:
            given = _signature(function.__func__).bind(self, *arguments).arguments
        except TypeError:
            raise Refusal(f"wrong number of arguments (in function 'sim.{name}')") from None
        for key, kind in function.__annotations__.items():
            if key in given and not _is_a(given[key], kind):
                raise Refusal(f"argument {key} is not correct (in function 'sim.{name}')")
        return function(*arguments)

    def advance(self):
        """One pass of the main script."""
        if not self._scripts:
            self._scripts = {h: self._load(o) for h, o in self.objects.items() if o.kind == "script"}
        self.roll(self.properties["timeStep"])
        self.time, self.steps, self._outlines = self.time + self.properties["timeStep"], self.steps + 1, None
        if self._passes_to_stop:
            self._passes_to_stop -= 1
            if not self._passes_to_stop:
                self.state, self._scripts = STOPPED, {}
                for item, local in self._initial:
                    item.local = local

    def getObject(self, path: str, options: dict = {}):  # noqa: B006
        """A path may skip levels, and alias{n} is the nth match."""
        found = [None] if path.startswith("/") else []
        for part in path[1:].split("/"):
            alias, _, number = part.removesuffix("}").partition("{")
            found = [item for item in self.objects.values() if item.alias == alias and item.is_under(found)]
            found = found[int(number) :][:1] if number else found
        if found:
            return next(handle for handle, item in self.objects.items() if item is found[0])
        if options.get("noError"):
            return -1
        raise Refusal("object does not exist, or alias/path is ill formatted.")

    def getObjectType(self, handle: int):
        return CONSTANTS[f"sceneobject_{self._get(handle).kind}"]

    def getObjectMatrix(self, handle: int, relative_to: int = WORLD):
        _expect(relative_to == WORLD)
        return self._get(handle).frame[:3].ravel().tolist()

    def setObjectMatrix(self, handle: int, matrix: (float, 12), relative_to: int = WORLD):
        frame = np.array([*matrix, 0, 0, 0, 1], float).reshape(4, 4)
        rotation = frame[:3, :3]
        _expect(relative_to == WORLD and np.allclose(rotation @ rotation.T, np.eye(3)) and np.linalg.det(rotation) > 0)
        self._get(handle).frame, self._outlines = frame, None

    def setObjectParent(self, handle: int, parent: int, keep_in_place: bool = True):
        item = self._get(handle)
        frame, item.parent = item.frame, self._get(parent)
        if keep_in_place:
            item.frame = frame

    def setObjectAlias(self, handle: int, alias: str):
        self._get(handle).alias = "".join(letter if letter.isalnum() else "_" for letter in alias)

    def removeObjects(self, handles: list, delayed: bool = False):
        for handle in handles:
            self._get(handle)
            del self.objects[handle]

    def createDummy(self, size: float):
        return self._create("dummy")

    def createPrimitiveShape(self, kind: int, sizes: (float, 3), options: int = 0):
        _expect(NAMED.get(kind, "").startswith("primitiveshape_") and min(sizes) > 0)
        return self._create("shape", round=NAMED[kind].endswith("cylinder"), sizes=sizes)

    def createJoint(self, kind: int, mode: int, options: int, sizes: (float, 2) = None):
        _expect((NAMED.get(kind), NAMED.get(mode), options) == ("joint_revolute", "jointmode_dynamic", 0))
        return self._create("joint", speed=0.0)

    def createProximitySensor(self, kind: int, sub_type: int, options: int, whole: (int, 8), real: (float, 15)):
        _expect((NAMED.get(kind), sub_type) == ("proximitysensor_ray", 16))
        faces = {"front": not options & 8, "back": not options & 16}
        return self._create("proximitysensor", offset=real[0], range=real[1], **faces)

    def createScript(self, kind: int, text: str, options: int = 0, language: str = "lua"):
        _expect((NAMED.get(kind), options, language) == ("scripttype_simulation", 0, "lua"))
        return self._create("script", text=text)

    def setBoolProperty(self, target: int, name: str, value: bool):
        self._set(target, name, value, bool)

    def setIntProperty(self, target: int, name: str, value: int):
        self._set(target, name, value, int)
        if (name, NAMED.get(value)) == ("dynCtrlMode", "jointdynctrl_velocity"):
            self._get(target).details["speed"] = math.pi / 2

    def getIntProperty(self, target: int, name: str):
        return self._properties(target, name, int)[name]

    def setFloatProperty(self, target: int, name: str, value: float):
        self._set(target, name, value, float)

    def setShapeMass(self, handle: int, mass: float):
        self._get(handle, "shape").details["mass"] = mass

    def setJointTargetForce(self, handle: int, force: float, signed: bool = True):
        self._get(handle, "joint").details["force"] = force

    def setJointTargetVelocity(self, handle: int, speed: float):
        self._get(handle, "joint").details["speed"] = speed

    def checkProximitySensor(self, handle: int, entity: int):
        _expect(entity == ALL)
        sensor = self._get(handle, "proximitysensor")
        frame, details = sensor.frame, sensor.details
        (dx, x), (dy, y), (dz, z) = frame[:3, 2:].tolist()
        _expect(abs(dz) < 1e-9 or math.isnan(dz))
        hits = []
        for outline in self._upright_outlines():
            if outline["bottom"] <= z <= outline["top"] and (span := _crossing(outline, x, y, dx, dy)):
                hits += [at for at, face in zip(span, ("front", "back"), strict=True) if details[face]]
        hits = [at for at in hits if 0 <= at - details["offset"] <= details["range"]]
        return int(bool(hits)), min(hits, default=0.0), [0.0, 0.0, min(hits, default=0.0)], -1, [0.0] * 3

    def callScriptFunction(self, name: str, handle: int, *arguments):
        self._get(handle, "script")
        if handle not in self._scripts:
            raise Refusal("script is not initialized.")
        lua = self._scripts[handle]
        try:
            return _from_lua(lua.globals()[name](*(_to_lua(lua, argument) for argument in arguments)))
        except (LuaError, Refusal, TypeError) as error:
            raise Refusal(f"error in script function.\n\t{error}") from None

    def saveScene(self, filename: str):
        _expect(self.state == STOPPED and filename.endswith(".ttt"))
        try:
            Path(filename).write_text("\n".join("/".join(item.aliases) for item in self.objects.values()))
        except OSError:
            raise Refusal("cannot write the file.") from None

    def getSimulationState(self):
        return self.state

    def getSimulationTime(self):
        return self.time

    def getSimulationTimeStep(self):
        return self.properties["timeStep"]

    def startSimulation(self):
        if self.state == STOPPED:
            self.time, self._initial = 0.0, [(item, item.local.copy()) for item in self.objects.values()]
        self.state = RUNNING

    def stopSimulation(self):
        """Only a request, which takes some more passes."""
        if self.state != STOPPED and not self._passes_to_stop:
            self.state, self._passes_to_stop = RUNNING, 3

    def _create(self, kind, **details):
        self.handles_given += 1
        self.objects[self.handles_given] = Object(kind, kind, copy.copy(PROPERTIES.get(kind, {})) | details)
        return self.handles_given

    def _get(self, handle, kind=None):
        if handle not in self.objects:
            raise Refusal("object does not exist.")
        if kind not in (None, self.objects[handle].kind):
            raise Refusal(f"object is not a {kind}.")
        return self.objects[handle]

    def _set(self, target, name, value, kind):
        self._properties(target, name, kind)[name] = value

    def _properties(self, target, name, kind):
        known = self.properties if target == SCENE else PROPERTIES.get(self._get(target).kind, {})
        if type(known.get(name)) is not kind:
            raise Refusal(f"'{name}' is an unknown property.")
        return self.properties if target == SCENE else self._get(target).details

    def _load(self, script):
        lua = LuaRuntime(unpack_returned_tuples=True)
        functions = {name: lambda *arguments, name=name: _to_lua(lua, self.invoke(name, arguments)) for name in API}
        lua.globals().package.loaded["sim"] = lua.table_from(CONSTANTS | functions)
        lua.execute(script.details["text"])
        return lua

    def _upright_outlines(self):
        if self._outlines is None:
            self._outlines = []
            for shape in self.objects.values():
                if shape.kind == "shape" and shape.details["detectable"] and (frame := shape.frame)[2, 2] > 0.999:
                    half = [size / 2 for size in shape.details["sizes"]]
                    heights = {"bottom": frame[2, 3] - half[2], "top": frame[2, 3] + half[2]}
                    self._outlines.append(
                        {"pose": shape.pose, "half": half, "round": shape.details["round"]} | heights
                    )
        return self._outlines

    def roll(self, seconds):
        """Robots swivel by their wheels, and what they grip moves as best fits the velocities that they want."""
        wheels, loads = {}, {}
        for wheel in self.objects.values():
            motor = wheel.parent
            if motor and motor.details.get("dynCtrlMode") == CONSTANTS["jointdynctrl_velocity"]:
                frame = motor.frame
                rim_speed = motor.details["speed"] * wheel.details["sizes"][0] / 2
                velocity = rim_speed * complex(frame[1, 2], -frame[0, 2])  # The axle crossed with the vertical.
                wheels.setdefault(motor.parent, []).append((complex(*frame[:2, 3]), velocity))
        for robot, ((one, its_velocity), (other, other_velocity)) in wheels.items():
            swivel = seconds * ((its_velocity - other_velocity) / (one - other)).imag
            wanted = (its_velocity + other_velocity) / 2 * np.exp(1j * swivel)
            loads.setdefault(robot.parent.parent, []).append((robot, turned(robot.frame, swivel), wanted))
        for load, team in loads.items():
            robots, frames, wanted = zip(*team, strict=True)
            arms = np.array([complex(*(frame - load.frame)[:2, 3]) for frame in frames])
            spin = (arms.conj() * wanted).imag.sum() / (abs(arms) ** 2).sum()
            moved, shift = turned(load.frame, spin * seconds), np.mean(wanted) * seconds
            moved[:2, 3] += shift.real, shift.imag
            load.frame = moved
            for robot, frame in zip(robots, frames, strict=True):
                frame[:3, 3] = robot.frame[:3, 3]
                robot.frame = frame


API = [name for name in vars(Model) if name != name.lower()]
_signature = functools.cache(inspect.signature)


def _expect(condition):
    if not condition:
        raise Refusal("invalid argument.")


def _is_a(value, kind):
    if isinstance(kind, tuple):
        return type(value) is list and len(value) == kind[1] and all(_is_a(entry, kind[0]) for entry in value)
    return type(value) is kind or (kind is float and type(value) is int)


def _to_lua(lua, value):
    if isinstance(value, tuple):
        return tuple(_to_lua(lua, entry) for entry in value)
    return lua.table_from(value) if isinstance(value, list) else value


def _from_lua(value):
    return [value[index + 1] for index in range(len(value))] if lua_type(value) == "table" else value


def _crossing(outline, x, y, dx, dy):
    """How far along a level line it enters and leaves a disc or a rectangle, if it does."""
    centre_x, centre_y, yaw = outline["pose"]
    to_shape = complex(math.cos(yaw), -math.sin(yaw))
    start, way = complex(x - centre_x, y - centre_y) * to_shape, complex(dx, dy) * to_shape
    half_x, half_y, _ = outline["half"]
    if outline["round"]:
        centre = -start / way
        chord = half_x**2 - centre.imag**2
        return (centre.real - math.sqrt(chord), centre.real + math.sqrt(chord)) if chord > 0 else None
    slabs = [
        sorted((side * half - at) / (step or 1e-300) for side in (-1, 1))
        for half, at, step in ((half_x, start.real, way.real), (half_y, start.imag, way.imag))
    ]
    enters, leaves = max(slab[0] for slab in slabs), min(slab[1] for slab in slabs)
    return (enters, leaves) if enters < leaves else None
