"""What runs in each of the bus's processes.

`transfer_queue.init` would give its actors names that every job on the cluster shares, and could not start them again.
"""

import asyncio
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from relax_core.errors import RunError
from relax_core.seams.runtime import Runtime
from relax_core.service import Rank, together

BUS = "bus"


@dataclass(frozen=True)
class Endpoints:
    """All that a client needs to connect."""

    secret: bytes
    controller: Any
    storage: str
    settings: Any
    """The storage's section of TransferQueue's config."""
    ray_store_index: str | None


class BusProcess:
    """The first has the controller. A single storage unit shares its process, and several have one each."""

    def __init__(self, config: Any, secret: bytes, runtime: Runtime, rank: Rank) -> None:
        from relax_core.cluster.bus.library import require_secret

        require_secret(secret)
        self._config, self._secret, self._runtime, self._rank = config, secret, runtime, rank
        self._storage = config.backend.storage_backend
        self._unit: Any = None
        self._index: Any = None
        self._index_name: str | None = None
        self._started: Any = None
        self._endpoints: asyncio.Task[Endpoints] | None = None
        try:
            self._start()
        except Exception as error:
            raise RunError(
                f"The sample bus could not start TransferQueue's {self._storage}: {error}\n"
                "Check that storage's package, servers and options, or use SimpleStorage."
            ) from error

    async def endpoints(self) -> Endpoints:
        if self._endpoints is None or (self._endpoints.done() and self._endpoints.exception()):
            self._endpoints = asyncio.create_task(self._find_endpoints())
        return await asyncio.shield(self._endpoints)

    async def unit(self) -> Any:
        return self._unit.get_zmq_server_info()

    async def heartbeat(self) -> dict[str, Any]:
        if self._index is not None:
            await self._index.__ray_ready__.remote()
        return {}

    async def close(self) -> None:
        """Stop what would outlive this process."""
        if self._storage == "Yuanrong" and self._started is not None:
            from transfer_queue.utils.yuanrong_utils import cleanup_yuanrong_resources

            await asyncio.to_thread(cleanup_yuanrong_resources, self._started)
        if self._index is not None:
            await asyncio.to_thread(ray.kill, self._index)
        if self._unit is not None and self._unit.storage_data.ssd_offload_enabled:
            with suppress(Exception):
                await asyncio.to_thread(self._unit.shutdown)  # Deletes what it has on disk.

    def _start(self) -> None:
        from transfer_queue.storage.bootstrap import StorageBootstrapProvider
        from transfer_queue.storage.simple_storage import SimpleStorageUnit

        from relax_core.cluster.bus.controller import Controller

        if self._rank.index == 0:
            self._controller = Controller()
            self._config.controller.zmq_info = self._controller.get_zmq_server_info()
        if self._storage == "RayStore":
            self._start_index()
        elif self._storage != "SimpleStorage":
            self._started = StorageBootstrapProvider.get_provider(self._storage)(self._config)
        elif self._rank.index or self._rank.count == 1:
            settings: Mapping[str, Any] = self._config.backend.SimpleStorage
            self._unit = SimpleStorageUnit.__ray_actor_class__(config={**settings, "_run_id": uuid.uuid4().hex})

    def _start_index(self) -> None:
        from transfer_queue.storage.clients.ray_storage_client import RayObjectRefStorage

        name = self._index_name = f"relax-{self._rank.group}"
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"name": name, "namespace": name, "num_cpus": 0, "scheduling_strategy": here}
        self._index = RayObjectRefStorage.options(**options).remote()
        ray.get(self._index.__ray_ready__.remote())

    async def _find_endpoints(self) -> Endpoints:
        settings = self._config.backend[self._storage]
        if self._storage == "SimpleStorage":
            others = (self._runtime.call(f"{BUS}-{index}", "unit") for index in range(1, self._rank.count))
            settings.zmq_info = {unit.id: unit for unit in await together(others) or [await self.unit()]}
        controller = self._controller.get_zmq_server_info()
        return Endpoints(self._secret, controller, self._storage, settings, self._index_name)
