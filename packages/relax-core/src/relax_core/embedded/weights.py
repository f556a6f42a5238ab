"""Weight sync between objects of one process."""

from collections.abc import Callable

from relax_core.seams.weights import NamedTensors, WeightReceiver


class InProcessSync:
    def __init__(self) -> None:
        self._receivers: dict[str, WeightReceiver] = {}

    def subscribe(self, name: str, receiver: WeightReceiver) -> None:
        self._receivers[name] = receiver

    async def publish(self, version: int, stream: Callable[[], NamedTensors]) -> None:
        # Looked up afresh each time, as an engine may join or be replaced while another is updated.
        served: list[WeightReceiver] = []
        while waiting := [receiver for receiver in self._receivers.values() if receiver not in served]:
            await waiting[0].update_weights(version, stream())
            served.append(waiting[0])
