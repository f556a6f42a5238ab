"""Simulators that run in another process and are reached over a socket."""

from abc import abstractmethod
from typing import Annotated, ClassVar, Protocol

from pydantic import AfterValidator, BeforeValidator, Field

from gsp_agents.config import Settings
from gsp_agents.environment import Array, Environment, Spec, Step
from gsp_agents.simulators.registry import OpenOptions, Simulator


class SimulatorError(ConnectionError):
    """A simulator timed out or sent a malformed message. The message names its endpoint."""


class ExperimentOver(EOFError):
    """Every simulator has finished all of its episodes."""


class ExternalEnvironment(Protocol):
    """Like `Environment`, but it cannot be reset, copied or saved.

    A world's first row begins an episode, as does the row after one that ends or interrupts an episode.
    """

    @property
    def spec(self) -> Spec: ...

    @property
    def lost_endpoints(self) -> str:
        """The endpoints of the simulators that timed out while the others went on, or an empty string."""

    def send(self, world_ids: Array, actions: Array) -> None:
        """Send actions for rows of `receive`. Each row gets exactly one reply, even if it ends its episode."""

    def receive(self) -> Step:
        """Wait until a world is ready. Raises SimulatorError, ExperimentOver or InterruptedError."""

    def close(self) -> None: ...


def _as_list(given: object) -> object:
    ports = [given] if isinstance(given, int | str) else given
    if isinstance(ports, list | tuple) and any(isinstance(port, bool) for port in ports):
        raise ValueError("should be a number or a list of numbers")
    return ports


def _require_unique(ports: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(ports)) < len(ports):
        raise ValueError("should name each port once")
    return ports


Ports = Annotated[
    tuple[Annotated[int, Field(ge=1, le=65_535)], ...],
    Field(min_length=1, max_length=256),
    BeforeValidator(_as_list),
    AfterValidator(_require_unique),
]
Host = Annotated[str, Field(pattern=r"^[\w.:*-]+$")]


def format_address(host: str, ports: tuple[int, ...]) -> str:
    is_range = len(ports) > 2 and ports == tuple(range(ports[0], ports[-1] + 1))
    return f"{host}:{ports[0]}-{ports[-1]}" if is_range else f"{host}:{','.join(map(str, ports))}"


class ExternalConfig(Settings):
    """External simulators"""

    port: Ports | None = None
    """One port for each world. Unset: 55555 for argos, 23000 for coppeliasim."""
    host: Host = "127.0.0.1"
    """The address that the trainer binds for argos (0.0.0.0 is every interface), or connects to for coppeliasim."""
    simulator_timeout: float = Field(default=60.0, gt=0, le=10**6)
    """Seconds to wait for a simulator, at the start and at every tick."""


class ExternalSimulator(Simulator, ExternalConfig):
    """It has one world for each port. Training and evaluation share those worlds."""

    default_port: ClassVar[int]

    @property
    def ports(self) -> tuple[int, ...]:
        return self.port or (self.default_port,)

    @property
    def address(self) -> str:
        return format_address(self.host, self.ports)

    @abstractmethod
    def connect(self, options: OpenOptions) -> ExternalEnvironment:
        """Returns once a simulator has answered."""

    @abstractmethod
    def expected_spec(self, *, continuous: bool, saved: Spec | None = None) -> Spec:
        """The spec that `connect` should find, judging by the settings and the spec of a checkpoint to be loaded."""

    def open(self, options: OpenOptions) -> Environment:
        from gsp_agents.shared_environment import SharedEnvironment  # It imports torch.

        return SharedEnvironment(self.connect(options), options.should_stop)
