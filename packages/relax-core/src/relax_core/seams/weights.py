"""How new weights reach the engines."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

NamedTensors = Iterable[tuple[str, "Tensor"]]


class WeightReceiver(Protocol):
    async def update_weights(self, version: int, tensors: NamedTensors) -> None:
        """Apply tensors, named as in the Hugging Face model class, between two decode steps.

        A tensor is valid only until the next is read. If reading raises, serve nothing until an update is complete.
        """


class WeightSync(Protocol):
    def subscribe(self, name: str, receiver: WeightReceiver) -> None:
        """Send later versions to `receiver`, in place of any earlier receiver of that name."""

    async def publish(self, version: int, stream: Callable[[], NamedTensors]) -> None:
        """Return once every receiver serves `version`. `stream` may be called more than once."""
