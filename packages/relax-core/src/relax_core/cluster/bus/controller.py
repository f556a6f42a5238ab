"""TransferQueue's controller, which knows which rows have which fields and holds no sample.

A row's key is its group's id, and one more row, with no data, seals a partition.
"""

import time
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

from transfer_queue import BaseSampler, BatchMeta
from transfer_queue.controller import TransferQueueController
from transfer_queue.utils.zmq_utils import ZMQMessage, ZMQRequestType

SEAL = "seal"
REFUSAL = "is sealed or already holds group"

_HOLD_SECONDS = 2.0
"""A held request may be that of a reader that has gone, so those behind it are answered after this long."""
_CHANGES = (ZMQRequestType.NOTIFY_DATA_UPDATE, ZMQRequestType.KV_RETRIEVE_META, ZMQRequestType.GET_META)


def _is_exhausted(partition: Any, task_name: str) -> bool:
    if partition is None or SEAL not in partition.keys_mapping:
        return False
    _, consumed = partition.get_consumption_status(task_name)
    return int(consumed.sum()) == len(partition.keys_mapping) - 1


class GroupSampler(BaseSampler):  # type: ignore[misc]
    """Gives out the ready groups with the lowest ids, and the seal once a task has had them all.

    A request that is repeated with the same `attempt` gets the same groups, so a cancelled one loses none.
    """

    def sample(
        self, ready_indexes: list[int], batch_size: int, *, partition: Any, task: str, attempt: str, limit: int | None
    ) -> tuple[list[int], list[int]]:
        if partition is None:
            return [], []
        given = self._states.setdefault(partition.partition_id, {})
        if not given.get(attempt):
            if not ready_indexes:
                return [partition.keys_mapping[SEAL]] if _is_exhausted(partition, task) else [], []
            given[attempt] = sorted(ready_indexes, key=lambda index: int(partition.revert_keys_mapping[index]))[:limit]
        return given[attempt], given[attempt]


@dataclass(frozen=True)
class _Held:
    since: float
    frames: list[Any]


class Controller(TransferQueueController.__ray_actor_class__):  # type: ignore[misc]
    """Holds an empty answer back until there is something to ask for, so that waiting readers need not poll."""

    def __init__(self) -> None:
        self._held: dict[tuple[str, str, tuple[str, ...]], deque[_Held]] = defaultdict(deque)
        """By partition, task and fields."""
        super().__init__(GroupSampler(), polling_mode=True)

    def kv_retrieve_meta(self, keys: list[str], partition_id: str, create: bool = False) -> BatchMeta:
        present = self.partitions[partition_id].keys_mapping if partition_id in self.partitions else {}
        for key in keys if create else ():
            if key != SEAL and (key in present or SEAL in present):
                raise ValueError(f"Step {partition_id} {REFUSAL} {key}")
        found = super().kv_retrieve_meta(keys, partition_id, create)
        if create and keys == [SEAL]:
            self.set_custom_meta({partition_id: {found.global_indexes[0]: {SEAL: True}}})
        return found

    def _process_request_loop(self, monitor: Any) -> None:
        socket, checked = self.request_handle_socket, time.monotonic()
        while True:
            if socket.poll(1000 * _HOLD_SECONDS / 4):
                self._answer(*socket.recv_multipart(copy=False), monitor=monitor)
            if (now := time.monotonic()) > checked + _HOLD_SECONDS / 4:
                checked = now
                for key, held in list(self._held.items()):
                    self._release(key, sum(each.since < now - _HOLD_SECONDS for each in held))

    def _answer(self, identity: Any, *frames: Any, monitor: Any) -> None:
        request = ZMQMessage.deserialize(list(frames))
        try:
            response = self._handle_request(request, monitor)
        except Exception as error:
            response = self._make_error_response(request.sender_id, str(error))
        reply, body = [identity, *response.serialize()], request.body
        if response.request_type is ZMQRequestType.GET_META_RESPONSE and not response.body["metadata"].size:
            key = body["partition_id"], body["task_name"], tuple(body["data_fields"])
            self._held[key].append(_Held(time.monotonic(), reply))
            return
        self.request_handle_socket.send_multipart(reply)
        for key in list(self._held) if request.request_type in _CHANGES else ():
            name, task, fields = key
            if name == body["partition_id"]:
                if _is_exhausted(self.partitions.get(name), task):
                    self._release(key, len(self._held[key]))
                elif request.request_type is ZMQRequestType.NOTIFY_DATA_UPDATE:
                    self._release(key, len(self.scan_data_status(name, list(fields), task)))

    def _release(self, key: tuple[str, str, tuple[str, ...]], count: int) -> None:
        """The answer stays empty and the reader asks again: rows given to one that has gone would be lost."""
        held = self._held[key]
        for _ in range(min(count, len(held))):
            self.request_handle_socket.send_multipart(held.popleft().frames)
        if not held:
            del self._held[key]
