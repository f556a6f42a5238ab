"""What a simulator in another process offers the trainer, and the ways in which it stops."""

from typing import Protocol

from gsp_agents import Spec, Step
from gsp_agents.environment import Array


class SimulatorError(ConnectionError):
    """A simulator fell silent or sent what cannot be used. The message names its endpoint."""


class ExperimentOver(EOFError):
    """Every simulator has run all the episodes that it was going to."""


class OutsideWorlds(Protocol):
    """An `Environment` that takes no seed, and can be neither reset, copied nor saved.

    A world's first row begins an episode, as does the row after one that ends or interrupts an episode.
    """

    @property
    def spec(self) -> Spec: ...

    @property
    def given_up(self) -> str:
        """The endpoints of the simulators that fell silent and that the others went on without, if any did."""

    def send(self, world_ids: Array, actions: Array) -> None:
        """Answer rows of `receive`. Each is answered once, even if it ends its episode."""

    def receive(self) -> Step:
        """Wait until a world is ready.

        Raises SimulatorError, ExperimentOver, or InterruptedError soon after the run is told to stop.
        """

    def close(self) -> None: ...
