"""TransferQueue, holding one row a group and one opaque value a field. Calls block.

`transfer_queue.init` would give its actors names that every job on the cluster shares, so the parts are assembled
here. The controller, and by default the one storage unit, run as threads: each actor would load torch again.
"""

import itertools
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import ray
import transfer_queue as tq
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tensordict import NonTensorStack, TensorDict
from transfer_queue import controller
from transfer_queue.storage import simple_storage
from transfer_queue.storage.bootstrap import StorageBootstrapProvider
from transfer_queue.storage.clients import StorageClientFactory, ray_storage_client
from transfer_queue.utils.yuanrong_utils import cleanup_yuanrong_resources

from relax_core.cluster.bus_options import has_actors_of_its_own, queue_config

_SAMPLERS = {
    "group": tq.GRPOGroupNSampler,  # Its default is one row a group.
    "rank-aware": tq.RankAwareSampler,
    "sequential": tq.SequentialSampler,
}


class _OnLoopback:
    """Listen on loopback instead of the node's address: these servers unpickle what they receive, unauthenticated.

    Only this process calls them. The setter discards the address that their constructors assign.
    """

    _node_ip = property(lambda self: "127.0.0.1", lambda self, address: None)


class _Controller(_OnLoopback, controller.TransferQueueController.__ray_actor_class__): ...  # type: ignore[misc]


class _StorageUnit(_OnLoopback, simple_storage.SimpleStorageUnit.__ray_actor_class__): ...  # type: ignore[misc]


class Store:
    def __init__(self, storage: str, sampler: str, options: Mapping[str, Any]) -> None:
        self.actors: dict[str, Any] = {}
        """The Ray actors that hold its data, by name."""
        self._storage, self._started = storage, None
        self._batches = itertools.count()
        self._controller = _Controller(_SAMPLERS[sampler](), polling_mode=True)
        config = queue_config(storage, options)
        config.controller.zmq_info = self._controller.get_zmq_server_info()
        self._start_storage(config)
        self._client = tq.TransferQueueClient(f"bus-{uuid.uuid4().hex[:8]}", config.controller.zmq_info)
        self._client.initialize_storage_manager(storage, config.backend[storage])

    def put(self, step: int, group_id: int, field: str, value: bytes) -> int:
        """Set one field of a group's row, which is created if need be. Returns the row's index."""
        row = self._client.kv_retrieve_meta([str(group_id)], str(step), create=True)
        self._client.put(TensorDict({field: NonTensorStack(value)}, batch_size=1), row)
        return int(row.global_indexes[0])

    def sample(self, step: int, reader: str, fields: Collection[str], count: int) -> list[int]:
        """Have the sampler consume `count` rows that have `fields`, for `reader`. Returns their indexes."""
        # Every reader needs every row, so each is a separate TransferQueue task with one rank.
        where = {"task_name": reader, "partition_id": str(step)}
        config = {"dp_rank": 0, "batch_index": next(self._batches), **where}
        return list(self._client.get_meta(list(fields), count, sampling_config=config, **where).global_indexes)

    def read(self, step: int, group_ids: list[int]) -> list[dict[str, bytes]]:
        """For each group, the fields that all of these groups have."""
        rows = self._client.kv_retrieve_meta([str(group_id) for group_id in group_ids], str(step))
        data = self._client.get_data(rows)
        return [{field: bytes(data[field][index]) for field in rows.field_names} for index in range(len(group_ids))]

    def clear(self, step: int) -> None:
        self._client.clear_partition(str(step))

    def close(self) -> None:
        """Stop what would outlive this process."""
        if self._storage == "Yuanrong" and self._started is not None:
            cleanup_yuanrong_resources(self._started)
        if self._storage == "SimpleStorage" and not self.actors:
            with suppress(Exception):
                self._unit.shutdown()  # Deletes what it has offloaded to disk.

    def _start_storage(self, config: Any) -> None:
        section = config.backend[self._storage]
        if self._storage == "RayStore":
            self.actors = {"RayObjectRefStorage": _private_ray_store()}
        elif self._storage != "SimpleStorage":
            self._started = StorageBootstrapProvider.get_provider(self._storage)(config)
        elif has_actors_of_its_own(section):
            self.actors = StorageBootstrapProvider.get_provider(self._storage)(config)
        else:
            self._unit = _StorageUnit(config={**section, "_run_id": uuid.uuid4().hex})
            section.zmq_info = {"TransferQueueStorageUnit#0": self._unit.get_zmq_server_info()}


def _private_ray_store() -> Any:
    """Start an unnamed index actor for RayStore. Jobs that shared the named one would overwrite each other's rows."""
    # It stays on the broker's node, since losing it would end the run.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    index = ray_storage_client.RayObjectRefStorage.options(num_cpus=0, scheduling_strategy=here).remote()

    class PrivateClient(ray_storage_client.RayStorageClient):  # type: ignore[misc]
        def __init__(self, config: object = None) -> None:
            self.storage_actor = index

    StorageClientFactory.register("RayStorageClient")(PrivateClient)
    return index
