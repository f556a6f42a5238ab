"""The scenario's settings."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from swarm_sim.arena import swarm_radius


class ScenarioConfig(BaseModel):
    """The built-in simulator"""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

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
        width = 2 * swarm_radius(self.num_robots)
        if self.use_gate and self.gate_min <= width:
            raise ValueError(
                f"gate_min ({self.gate_min}) must be above {width:.2f}, "
                f"the width in metres of {self.num_robots} robots and their payload"
            )
        if self.gate_curriculum and not self.use_gate:
            raise ValueError("gate_curriculum needs use_gate")


class TransportConfig(ScenarioConfig):
    """Sensors and actions in the transport task"""

    prox_filter_angle_deg: float = Field(default=60.0, ge=0, le=180)
    """Proximity sensors within this many degrees of the payload's bearing read 0."""
    options_per_action: int = Field(default=3, ge=2, le=101)
    """Discrete choices for each wheel, evenly spaced from -0.1 to 0.1 cm/s a tick."""
    min_max_action: float = Field(default=1.0, gt=0, le=20)
    """The most that a continuous action changes a wheel's speed, in cm/s a tick."""
    action_repeat: int = Field(default=1, ge=1, le=10**9)
    """Ticks on which each action is applied."""
