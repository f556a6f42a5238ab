"""What the parts of the task are called in a scene, and how they are found."""

from dataclasses import dataclass

from swarm_zmq.coppeliasim.connection import Connection


@dataclass(frozen=True, kw_only=True)
class SceneNames:
    """Object paths, in which # stands for a number from 0. Those of motors and sensors start at their robot."""

    robot: str = "/Robot#"
    left_motor: str = "/LeftMotor"
    right_motor: str = "/RightMotor"
    sensor: str = "/Sensor#"
    payload: str = "/Payload"
    goal: str = "/Goal"
    obstacle: str = "/Obstacle#"
    gate: str = "/Gate#"

    def path(self, key: str, number: int = 0) -> str:
        template: str = getattr(self, key)
        return template.replace("#", str(number))


class SceneError(ValueError):
    """The scene does not fit. `key` is the field of `SceneNames` at fault, if one is."""

    def __init__(self, key: str | None, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.key, self.problem = key, problem


class Finder:
    """Turns names into handles. No object may play two parts."""

    def __init__(self, connection: Connection, names: SceneNames) -> None:
        self._connection, self._names = connection, names
        self._keys: dict[int, str] = {}

    def one(self, key: str, number: int = 0, *, under: str = "", kind: str | None = None) -> int:
        """`kind` is what follows sceneobject_ in the name of CoppeliaSim's constant."""
        connection, path = self._connection, under + self._names.path(key, number)
        handle = find(connection, path)
        if handle is None:
            raise SceneError(key, f"the scene at {connection.endpoint} has no {path}.")
        if handle in self._keys:
            raise SceneError(key, f"{path} at {connection.endpoint} is already in use as a {self._keys[handle]}.")
        if kind and connection.call("sim.getObjectType", handle) != connection.constant(f"sceneobject_{kind}"):
            raise SceneError(key, f"{path} at {connection.endpoint} is not a {kind}.")
        self._keys[handle] = key
        return handle

    def exactly(self, count: int, key: str, *, under: str = "", kind: str | None = None) -> list[int]:
        """One more is refused too, as it would take part unseen."""
        handles = [self.one(key, number, under=under, kind=kind) for number in range(count)]
        spare = under + self._names.path(key, count)
        if find(self._connection, spare) not in (None, *handles):
            endpoint = self._connection.endpoint
            raise SceneError(key, f"the scene at {endpoint} has {spare}, but the task has {count} of these.")
        return handles


def find(connection: Connection, path: str) -> int | None:
    handle = connection.call("sim.getObject", path, {"noError": True})
    return None if handle < 0 else int(handle)
