"""The scenario's settings."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from swarm_sim import arena, outline
from swarm_sim.course import Course
from swarm_sim.tick import FORCE_SIZE, OBSERVATION_SIZE

_STRICT = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


def _in_order(ends: tuple[float, ...]) -> tuple[float, ...]:
    if ends[0] > ends[-1]:
        raise ValueError("should give the lower end first")
    return ends


def _as_list(given: object) -> object:
    if isinstance(given, bool):
        raise ValueError("should be a number, or the two ends of a range")
    return [given] if isinstance(given, int | float | str) else given


_ONE_OR_TWO = (Field(min_length=1, max_length=2), BeforeValidator(_as_list), AfterValidator(_in_order))
_X = Annotated[float, Field(ge=-arena.HALF_WIDTH, le=arena.HALF_WIDTH)]
_Y = Annotated[float, Field(ge=-arena.HALF_HEIGHT, le=arena.HALF_HEIGHT)]
_Range = Annotated[tuple[Annotated[float, Field(ge=0.01, le=10_000)], ...], *_ONE_OR_TWO]
_RangeOfX = Annotated[tuple[_X, ...], *_ONE_OR_TWO]
_RangeOfY = Annotated[tuple[_Y, ...], *_ONE_OR_TWO]
# A wall may run past the arena's edge, so that it leaves no slit there.
_End = Annotated[float, Field(ge=-20, le=20)]
_Corners = Annotated[tuple[tuple[float, float], ...], Field(min_length=3, max_length=32)]


class ScenarioConfig(BaseModel):
    """The built-in simulator"""

    model_config = _STRICT

    num_robots: int = Field(default=4, ge=2, le=64)
    """Robots that grip the payload."""
    # Whatever the start, eleven obstacles always leave room for a twelfth.
    num_obstacles: int = Field(default=0, ge=0, le=12)
    """Round obstacles between the start and the goal."""
    use_gate: bool = False
    """Put a wall with one gap between the start and the goal."""
    gate_min: float = Field(default=4.0, gt=0, le=10)
    """The gate's final gap, in metres."""
    gate_curriculum: int = Field(default=0, ge=0, le=2)
    """How the gap narrows from 10 m: 0 at once, 1 by 0.5 m every 50 episodes, 2 by 0.5 m when 16 of 20 succeed."""
    max_num_robot_failures: int = Field(default=0, ge=0)
    """Robots that may fail in an episode."""
    chance_failure: float = Field(default=0.25, ge=0, le=1)
    """The chance that each of those robots does fail."""
    max_ticks: int = Field(default=4500, ge=1, le=10**9)
    """Ticks of 0.1 s before an episode times out."""

    @property
    def ring_radius(self) -> float:
        """The radius around the payload's centre that contains the payload and every robot's centre."""
        return arena.ring_radius(self.num_robots)

    @property
    def reach(self) -> float:
        """The radius of the swarm's outer circle."""
        return self.ring_radius + arena.ROBOT_RADIUS

    @property
    def least_gate(self) -> float:
        """The gate's gap must be wider than this."""
        return 2 * self.reach

    @model_validator(mode="after")
    def _check_scenario(self) -> Self:
        self.check_scenario()
        return self

    def check_scenario(self) -> None:
        """Raises ValueError if the keys contradict each other."""
        if self.max_num_robot_failures >= self.num_robots:
            raise ValueError(
                f"max_num_robot_failures ({self.max_num_robot_failures}) must be below num_robots "
                f"({self.num_robots}), so that a robot is left to carry the payload"
            )
        width = 2 * self.reach
        if width > 2 * arena.LARGEST_SWARM:
            raise ValueError(
                f"payload_shape: with room for {self.num_robots} robots around it, the swarm would be {width:.1f} m "
                f"wide, and the most is {2 * arena.LARGEST_SWARM:g}"
            )
        if self.use_gate and self.gate_min <= self.least_gate:
            raise ValueError(
                f"gate_min ({self.gate_min}) must be above {self.least_gate:.2f}, "
                f"the width in metres of {self.num_robots} robots and their payload"
            )
        if self.gate_curriculum and not self.use_gate:
            raise ValueError("gate_curriculum needs use_gate")


class CourseConfig(BaseModel):
    """The course and its reward in the built-in simulator"""

    model_config = _STRICT

    walls: Annotated[tuple[tuple[_End, _End, _End, _End], ...], Field(max_length=32)] = ()
    """Straight walls with round ends, each as [x0, y0, x1, y1] in metres."""
    wall_thickness: float = Field(default=arena.WALL_THICKNESS, ge=0.1, le=5)
    """In metres."""
    start_x: _RangeOfX | None = None
    """Where the payload starts: one number, or a range from which each episode draws. Unset: -9.1 to -5.9."""
    start_y: _RangeOfY | None = None
    """The same for y. Unset: -4.1 to 4.1. Both defaults shrink for a large swarm."""
    goal_x: _RangeOfX = (arena.GOAL_X,)
    """The goal's centre: one number or a range."""
    goal_y: _RangeOfY = (arena.GOAL_Y,)
    """The same for y."""
    goal_radius: float = Field(default=arena.GOAL_RADIUS, ge=0.1, le=10)
    """How near the payload's centre must come to the goal's, in metres."""
    progress_reward: Literal["direction", "path"] = "direction"
    """direction pays for heading straight at the goal, at any speed. path pays for metres gained round the walls."""
    proximity_penalty: float = Field(default=1.0, ge=0, le=100)
    """The weight in a robot's reward of the sum of its proximity readings."""


class ConditionsConfig(CourseConfig):
    """Real conditions in the built-in simulator"""

    informed_robots: int | None = Field(default=None, ge=1, le=64)
    """Robots that sense the goal, drawn anew in each episode. The others read 0 for it. Unset: all."""
    force_sensor: bool = False
    """Add two readings: the force that the robot's grip puts on the payload, ahead and to the left, in newtons."""
    bearing_bias: float = Field(default=0.0, ge=0, le=360)
    """The standard deviation, in degrees, of a robot's error in its bearings and rays, which lasts an episode."""
    distance_noise: float = Field(default=0.0, ge=0, le=100)
    """The standard deviation of each sensed distance, in metres."""
    bearing_noise: float = Field(default=0.0, ge=0, le=360)
    """The same for each bearing, in degrees."""
    proximity_noise: float = Field(default=0.0, ge=0, le=10)
    """The same for the logarithm of each proximity reading: 0.1 is about 10%."""
    payload_mass: _Range = (arena.PAYLOAD_MASS,)
    """In kilograms: one number, or a range from which each episode draws."""
    ground_friction: _Range = (arena.GROUND_FORCE,)
    """The most that the ground holds the payload back, in newtons: one number or a range."""
    wheel_traction: _Range = (arena.TRACTION,)
    """The most that a robot pulls, in newtons: one number or a range."""
    payload_shape: Literal["disc", "prism", "wedge", "bar", "tee", "random"] | _Corners = "disc"
    """A name, or a polygon's corners as [x, y] pairs in metres. random is a new hexagon in each episode."""
    mass_offset: float = Field(default=0.0, ge=0, le=0.5)
    """Metres by which each episode moves the centre of mass from the shape's own, in a random direction."""

    @field_validator("payload_shape")
    @classmethod
    def _check_corners(cls, shape: object) -> object:
        if not isinstance(shape, str):
            outline.corners_of(shape)
        return shape


class TransportConfig(ScenarioConfig, ConditionsConfig):
    """Sensors and actions in the transport task"""

    prox_filter_angle_deg: float | None = Field(default=None, ge=0, le=180)
    """Mask only the proximity sensors this close to the payload's bearing. Unset: mask the payload and teammates."""
    options_per_action: int = Field(default=3, ge=2, le=101)
    """Discrete choices for each wheel, evenly spaced from -0.1 to 0.1 cm/s a tick."""
    min_max_action: float = Field(default=1.0, gt=0, le=20)
    """The most that a continuous action changes a wheel's speed, in cm/s a tick."""
    action_repeat: int = Field(default=1, ge=1, le=10**9)
    """Ticks on which each action is applied."""

    def check_scenario(self) -> None:
        super().check_scenario()
        if self.informed_robots and self.informed_robots > self.num_robots:
            raise ValueError(f"informed_robots ({self.informed_robots}) cannot exceed num_robots ({self.num_robots})")
        if self.walls and self.use_gate:
            raise ValueError("use_gate: a gate in a random place could shut the way between the walls. Set only one.")
        self.course.check(self.reach, hazards=bool(self.num_obstacles or self.use_gate))

    @property
    def course(self) -> Course:
        growth = max(self.ring_radius - arena.SMALLEST_RING, 0.0)
        x = self.start_x or (arena.START_X[0] + growth, arena.START_X[1])
        y = self.start_y or (growth - arena.START_Y, arena.START_Y - growth)
        goal = (self.goal_x[0], self.goal_y[0], self.goal_x[-1], self.goal_y[-1])
        return Course((x[0], y[0], x[-1], y[-1]), goal, self.goal_radius, self.walls, self.wall_thickness / 2)

    @property
    def rigid_body(self) -> tuple[outline.Corners, outline.Corners] | None:
        """The payload's corners and the robots' centres, unless it is a disc or differs between episodes."""
        if self.payload_shape in ("disc", "random"):
            return None
        corners, directions = self.corners * self.payload_growth, outline.ring_directions(self.num_robots)
        return corners, directions * outline.grip_distances(corners, directions, arena.GRIP_REACH)

    @property
    def least_gate(self) -> float:
        """With nothing else in the way, a polygon has room to turn its narrowest side to the gate."""
        if self.num_obstacles or self.walls or not (body := self.rigid_body):
            return super().least_gate
        radii = np.repeat([0, arena.ROBOT_RADIUS], [len(part) for part in body])
        return outline.least_width(np.concatenate(body), radii)

    @property
    def observation_size(self) -> int:
        return OBSERVATION_SIZE + FORCE_SIZE * self.force_sensor

    @property
    def corners(self) -> outline.Corners:
        """The corners of a payload with a fixed outline, before scaling by `payload_growth`."""
        shape = self.payload_shape
        return outline.corners_of(outline.NAMED[shape] if isinstance(shape, str) else shape)

    @property
    def payload_growth(self) -> float:
        """The factor by which a polygon is scaled up, so that the robots fit around it."""
        nearest = outline.RANDOM_INRADIUS if self.payload_shape == "random" else outline.inradius(self.corners)
        return max(1.0, (arena.tightest_ring(self.num_robots) - arena.GRIP_REACH) / nearest)

    @property
    def ring_radius(self) -> float:
        if self.payload_shape == "disc":
            return super().ring_radius
        farthest = outline.RANDOM_RADII[1] if self.payload_shape == "random" else float(abs(self.corners).max())
        return farthest * self.payload_growth + arena.GRIP_REACH
