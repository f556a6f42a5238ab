"""One process's TransferQueue client, for rows whose columns are bytes."""

import asyncio
import uuid
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from tensordict import NonTensorStack, TensorDict
from transfer_queue import BatchMeta
from transfer_queue.client import AsyncTransferQueueClient
from transfer_queue.utils.zmq_utils import ZMQSocketPool

from relax_core.cluster.bus import library
from relax_core.cluster.bus.controller import REFUSAL, SEAL
from relax_core.cluster.bus.process import BUS, Endpoints
from relax_core.errors import ServiceLostError

Result = TypeVar("Result")
Row = tuple[int, dict[str, Any]]
"""TransferQueue's index, and what the storage needs to find each column."""

_BYTES = {"dtype": None, "shape": None, "is_nested": False, "is_non_tensor": True}
_WAITING_REQUESTS = 1024


class Connection:
    def __init__(self, endpoints: Endpoints) -> None:
        library.require_secret(endpoints.secret)
        if endpoints.ray_store_index:
            library.use_ray_store_index(endpoints.ray_store_index)
        self._client = client = AsyncTransferQueueClient(f"bus-{uuid.uuid4().hex[:8]}", endpoints.controller)
        # The controller holds the requests of waiting readers, which would soon fill the default pool of 4 sockets.
        client.controller_rpc_pool = ZMQSocketPool(
            client.zmq_context, client.client_id, "request_handle_socket", maxsize=_WAITING_REQUESTS
        )
        client.initialize_storage_manager(endpoints.storage, endpoints.settings)
        self._storage, self._storage_blocks = client.storage_manager, endpoints.storage != "SimpleStorage"

    async def create(self, step: int, group_ids: Sequence[int]) -> list[Row]:
        try:
            return _rows(await self._client.async_kv_retrieve_meta(list(map(str, group_ids)), str(step), create=True))
        except RuntimeError as error:
            if REFUSAL in str(error):
                raise ValueError(str(error).rpartition(": ")[2]) from None
            raise

    async def seal(self, step: int) -> None:
        await self._client.async_kv_retrieve_meta([SEAL], str(step), create=True)

    async def find(self, step: int, group_id: int) -> Row:
        for row in _rows(await self._client.async_kv_retrieve_meta([str(group_id)], str(step))):
            return row
        raise KeyError(group_id)

    async def take(self, step: int, reader: str, columns: list[str], attempt: str, limit: int | None) -> list[Row]:
        """Wait for rows that have `columns`, and that `reader` has not taken. Empty once it has had a sealed step."""
        sampling = {"task": reader, "attempt": attempt, "limit": limit}
        while not (found := await self._client.async_get_meta(columns, 0, str(step), "fetch", reader, sampling)).size:
            pass
        return [] if found.custom_meta[0].get(SEAL) else _rows(found)

    async def store(self, step: int, rows: Sequence[Row], values: Sequence[Mapping[str, bytes]]) -> None:
        columns = {name: NonTensorStack(*(own[name] for own in values)) for name in values[0]}
        await self._in_storage(self._storage.put_data(TensorDict(columns, batch_size=len(rows)), _meta(step, rows)))

    async def load(self, step: int, rows: Sequence[Row], columns: Sequence[str]) -> list[dict[str, bytes]]:
        found = await self._in_storage(self._storage.get_data(_meta(step, rows, columns)))
        by_column = [found.get(name).tolist() for name in columns]
        return [dict(zip(columns, values, strict=True)) for values in zip(*by_column, strict=True)]

    async def count(self, step: int) -> int:
        return len((await self._client.async_kv_list(str(step))).get(str(step), {}).keys() - {SEAL})

    async def clear(self, step: int) -> None:
        # The client's own method would warn of a partition that is not there, and fail on one that has only a seal.
        if (rows := await self._client._get_partition_meta(str(step))) is not None:
            if rows.field_names:
                await self._client._mark_clearing_in_controller(rows)
                await self._in_storage(self._storage.clear_data(rows))
            await self._client._clear_partition_in_controller(str(step))

    def close(self) -> None:
        self._client.close()

    async def _in_storage(self, request: Coroutine[Any, Any, Result]) -> Result:
        try:
            # The key-value stores' clients block, although their methods are async.
            return await (asyncio.to_thread(asyncio.run, request) if self._storage_blocks else request)
        except Exception as error:
            # With RayStore, a row dies with the role that wrote it. The Controller finds out what was lost.
            raise ServiceLostError(f"The sample bus's storage failed: {error}", (BUS,)) from error


def _rows(found: BatchMeta) -> list[Row]:
    return list(zip(found.global_indexes, found._custom_backend_meta, strict=True))


def _meta(step: int, rows: Sequence[Row], columns: Sequence[str] = ()) -> BatchMeta:
    indexes, backend = zip(*rows, strict=True)
    schema = dict.fromkeys(columns, _BYTES)
    return BatchMeta(list(indexes), [str(step)] * len(rows), schema, _custom_backend_meta=list(backend))
