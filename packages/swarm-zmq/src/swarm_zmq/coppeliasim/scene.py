"""A CoppeliaSim scene, stepped in lockstep with the trainer."""

import logging
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from swarm_zmq.coppeliasim.connection import CoppeliaConnection, CoppeliaError
from swarm_zmq.coppeliasim.objects import Finder, SceneError, SceneNames, find_object, get_pose, make_pose, set_pose

logger = logging.getLogger(__name__)

Point = tuple[float, float]

_SCRIPT = "SwarmExchange"
_CLOSING_SECONDS = 5.0
_TIME_TOLERANCE = 1e-5


class SceneState(NamedTuple):
    """A scene's state after a tick, in metres and radians."""

    payload: NDArray[np.float64]  # x, y, yaw
    robots: NDArray[np.float64]  # [robots, 3]: x, y, heading
    distances: NDArray[np.float64]  # [robots, sensors], from each sensor's origin; infinite if it detects nothing


class Scene:
    """Finds the named objects in the open scene, and stops its simulation. It owns `connection` from then on.

    A robot's x axis points ahead and its z axis up. Its sensors are evenly spaced and numbered anticlockwise, the
    first half a spacing from ahead. `tick` is seconds. A scene that does not fit raises SceneError.
    """

    def __init__(
        self,
        connection: CoppeliaConnection,
        names: SceneNames,
        *,
        robots: int,
        sensors: int,
        tick: float,
        obstacles: int = 0,
        gate_walls: int = 0,
    ) -> None:
        self._connection, self._names, self._tick = connection, names, tick
        self._script: int | None = None
        self._time: float | None = None
        finder = Finder(connection, names)
        self._payload, goal = finder.one("payload"), finder.one("goal")
        self._robots = finder.exactly(robots, "robot")
        self._props = finder.exactly(obstacles, "obstacle") + finder.exactly(gate_walls, "gate")
        self._motors: list[int] = []
        self._sensors: list[int] = []
        for number in range(robots):
            path = names.path("robot", number)
            self._motors += [finder.one(key, under=path, kind="joint") for key in ("left_motor", "right_motor")]
            self._sensors += finder.exactly(sensors, "sensor", under=path, kind="proximitysensor")
        self._steps_per_tick = self._count_steps()

        self._stop()
        bodies = (self._payload, *self._robots, *self._props)
        self._initial = {handle: get_pose(connection, handle) for handle in bodies}
        self._wheel_signs = np.array([self._check_robot(number, sensors) for number in range(robots)])
        x, y = get_pose(connection, goal)[:2, 3]
        self.goal: Point = float(x), float(y)

    def restart(self, payload: tuple[float, float, float], props: Sequence[Point] = ()) -> SceneState:
        """Begins a new simulation with the payload at rest at x, y and yaw, and the robots in formation around it.

        `props` are the centres of the obstacles, then of the gate's walls.
        """
        connection, initial = self._connection, self._initial[self._payload]
        if len(props) != len(self._props):
            raise ValueError(f"props must be {len(self._props)} points, not {len(props)}")
        self._stop()
        if self._script is None:
            self._remove_script()  # A trainer that was killed may have left one behind.
            source = files(__package__).joinpath("exchange.lua").read_text(encoding="utf-8")
            self._script = connection.call("sim.createScript", connection.constant("scripttype_simulation"), source)
            connection.call("sim.setObjectAlias", self._script, _SCRIPT)
        x, y, yaw = payload
        turn = yaw - math.atan2(initial[1, 0], initial[0, 0])
        move = make_pose(x, y, yaw=turn) @ make_pose(-initial[0, 3], -initial[1, 3])
        for handle in (self._payload, *self._robots):
            set_pose(connection, handle, move @ self._initial[handle])
        for handle, centre in zip(self._props, props, strict=True):
            pose = self._initial[handle].copy()
            pose[:2, 3] = centre
            set_pose(connection, handle, pose)
        for motor in self._motors:
            connection.call("sim.setJointTargetVelocity", motor, 0.0)
        connection.call("sim.setStepping", True)  # Every stop switches it off.
        connection.call("sim.startSimulation")
        connection.call("sim.step")  # The script can be called only once a first step has initialised it.
        self._time, state = self._observe()
        return state

    def tick(self, wheel_speeds: ArrayLike) -> SceneState:
        """Applies [robots, 2] wheel speeds for one tick: left and right, in radians per second, positive forwards."""
        connection, speeds = self._connection, np.asarray(wheel_speeds, np.float64)
        if speeds.shape != self._wheel_signs.shape or not np.isfinite(speeds).all():
            raise ValueError(f"wheel_speeds must be finite numbers of shape {self._wheel_signs.shape}")
        before, self._time = self._time, None
        if before is None:
            raise RuntimeError("call restart first, and again after a tick has failed")
        signed = (speeds * self._wheel_signs).ravel().tolist()
        connection.call("sim.callScriptFunction", "drive", self._script, self._motors, signed)
        for _ in range(self._steps_per_tick):
            connection.call("sim.step")
        now, state = self._observe()
        if abs(now - before - self._tick) > _TIME_TOLERANCE:
            raise CoppeliaError(
                f"CoppeliaSim at {connection.endpoint} left lockstep: a tick of {self._tick:g} s took its clock from "
                f"{before:.3f} s to {now:.3f} s. Something else has paused, stopped or released the simulation."
            )
        self._time = now
        return state

    def close(self) -> None:
        """Stops the simulation and puts the scene back as it was, if CoppeliaSim still answers."""
        connection = self._connection
        connection.timeout, connection.should_stop = min(connection.timeout, _CLOSING_SECONDS), lambda: False
        script, self._script, self._time = self._script, None, None
        try:
            if script is not None:
                self._stop()
                connection.call("sim.setStepping", False)
                for handle, pose in self._initial.items():
                    set_pose(connection, handle, pose)
                self._remove_script()
        except OSError as error:
            logger.warning("The scene was left as it is. %s", error)
        finally:
            connection.close()

    def _observe(self) -> tuple[float, SceneState]:
        bodies, endpoint = [self._payload, *self._robots], self._connection.endpoint
        answer = self._connection.call("sim.callScriptFunction", "observe", self._script, bodies, self._sensors)
        expected = 1 + 3 * len(bodies) + len(self._sensors)
        if not isinstance(answer, list) or len(answer) != expected:
            raise CoppeliaError(f"The script {_SCRIPT} at {endpoint} gave {answer!r:.60}, not {expected} numbers.")
        numbers = np.array(answer, np.float64)
        if not np.isfinite(numbers).all():
            raise CoppeliaError(
                f"CoppeliaSim at {endpoint} gave numbers that are not finite: its physics has diverged."
            )
        (now,), poses, distances = np.split(numbers, [1, 1 + 3 * len(bodies)])
        poses, distances = poses.reshape(-1, 3), distances.reshape(len(self._robots), -1)
        return float(now), SceneState(poses[0], poses[1:], np.where(distances < 0, np.inf, distances))

    def _stop(self) -> None:
        """Stopping also ends every other client's stepping mode, such as that of a trainer that was killed."""
        connection = self._connection
        self._time = None
        connection.call("sim.stopSimulation")
        check = connection.watch("did not stop its simulation")
        while connection.call("sim.getSimulationState") != connection.constant("simulation_stopped"):
            check()

    def _count_steps(self) -> int:
        step = self._connection.call("sim.getSimulationTimeStep")
        steps: int = round(self._tick / step)
        if abs(steps * step - self._tick) > _TIME_TOLERANCE / 2:
            raise SceneError(
                None,
                f"The scene at {self._connection.endpoint} has a simulation time step of {step:g} s, which does not "
                f"divide the task's tick of {self._tick:g} s. Change it in Simulation > Simulation settings.",
            )
        return steps

    def _check_robot(self, number: int, sensors: int) -> list[float]:
        """Validates a robot's motors and sensors. Returns the sign of the speed that drives each wheel forwards."""
        connection, names, path = self._connection, self._names, self._names.path("robot", number)
        to_robot = np.linalg.inv(self._initial[self._robots[number]])
        signs = []
        for wheel, (key, side) in enumerate({"left_motor": 1, "right_motor": -1}.items()):
            motor, where = self._motors[2 * number + wheel], f"{path}{names.path(key)} at {connection.endpoint}"
            control = connection.call("sim.getIntProperty", motor, "dynCtrlMode")
            if control != connection.constant("jointdynctrl_velocity"):
                raise SceneError(key, f"{where} would ignore its speeds: set its control mode to Velocity.")
            axis, offset = (to_robot @ get_pose(connection, motor))[1, 2:]  # A joint turns about its z axis.
            if abs(axis) < 0.99 or offset * side <= 0:
                raise SceneError(
                    key, f"{where} is no axle on that side of {path}, whose x axis must point ahead and z axis up."
                )
            signs.append(math.copysign(1, axis))
        for ray in range(sensors):
            ahead, left = (to_robot @ get_pose(connection, self._sensors[number * sensors + ray]))[:2, 2]
            found, wanted = math.degrees(math.atan2(left, ahead)), (ray + 0.5) * 360 / sensors
            if abs(math.remainder(found - wanted, 360)) > 90 / sensors:
                raise SceneError(
                    "sensor",
                    f"{path}{names.path('sensor', ray)} at {connection.endpoint} looks {found % 360:.1f} degrees "
                    f"anticlockwise from ahead, not {wanted:g}.",
                )
        return signs

    def _remove_script(self) -> None:
        if (handle := find_object(self._connection, f"/{_SCRIPT}")) is not None:
            self._connection.call("sim.removeObjects", [handle])
