"""The sample bus on TransferQueue."""

import asyncio
import pickle
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from relax_core.cluster.broker import GROUP, Broker, actor_lost
from relax_core.cluster.outcome import dumps
from relax_core.cluster.session import current_cluster
from relax_core.errors import RunError
from relax_core.sample import Group
from relax_core.seams.bus import FieldValue, SampleField

_WAIT_SECONDS = 20
"""A waiting reader asks again this often, so that the broker soon drops the request of a reader that has died."""
_ANSWER_SECONDS = 300
_SETTLE_SECONDS = 5

_settling: set[asyncio.Task[None]] = set()
"""Keeps background tasks alive, because the event loop holds only weak references to them."""


@contextmanager
def transfer_queue_bus(
    *, storage: str = "SimpleStorage", sampler: str = "group", options: Mapping[str, Any] | None = None
) -> Iterator["TransferQueueBus"]:
    """Start a bus, inside `ray_session`. `options` are merged into TransferQueue's config.

    Keys other than its sections (`backend`, `controller`, `metrics`) are taken as settings of `storage`.
    """
    seconds = current_cluster().start_timeout
    # The broker runs on the driver's node, so that the run can survive the loss of any other node.
    # The affinity must be hard: Ray ignores a soft one for an actor with no resources, and picks a node at random.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor_class: Any = ray.remote(Broker)
    broker = actor_class.options(num_cpus=0, max_concurrency=100_000, scheduling_strategy=here).remote()
    try:
        _open(broker, seconds, storage, sampler, dict(options or {}))
        try:
            yield TransferQueueBus(broker)
        finally:
            with suppress(RayError):
                ray.get(broker.do.remote("close"), timeout=30 if storage == "Yuanrong" else _SETTLE_SECONDS)
    finally:
        ray.kill(broker)  # Ray also kills the storage's actors, which the broker owns.


def _open(broker: Any, seconds: float, *settings: Any) -> None:
    try:
        ray.get(broker.do.remote("open", *settings), timeout=seconds).unwrap()
    except GetTimeoutError:
        raise RunError(
            f"The sample bus did not start within {seconds:g} s. Each storage unit of several needs a free CPU: "
            "see what is free with `ray status`, or raise --service-start-timeout."
        ) from None
    except RayError as error:
        raise RunError(f"The sample bus's actor Broker died while starting: {error}") from error


async def _answer(reply: Any) -> Any:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await reply
    except RayError as error:
        raise actor_lost("Broker") from error
    except TimeoutError:
        raise RunError(
            f"The sample bus's actor Broker has not answered for {_ANSWER_SECONDS} s. "
            "Check its node and the storage, then resume with --load."
        ) from None


class TransferQueueBus:
    """A pickled copy is the same bus, in any process of the cluster."""

    def __init__(self, broker: Any) -> None:
        self._broker = broker

    async def put(self, step: int, group: Group) -> None:
        await self._do("put", step, group.id, [len(sample.tokens) for sample in group.samples], dumps(group))

    async def seal(self, step: int) -> None:
        await self._do("seal", step)

    async def write(self, step: int, group_id: int, field: SampleField, values: Sequence[FieldValue]) -> None:
        await self._do("write", step, group_id, field, [len(value) for value in values], dumps(list(values)))

    async def get(self, step: int, reader: str, fields: Collection[SampleField] = ()) -> list[Group]:
        async def requeue(reply: Any) -> None:
            if unread := (await _answer(reply)).unwrap():
                await self._do("requeue", step, reader, unread.serial, list(unread.rows))

        while (delivery := await self._do("take", step, reader, list(fields), if_cancelled=requeue)) is None:
            await _answer(self._broker.wait.remote(step, reader, list(fields), _WAIT_SECONDS))
        return [_group(delivery.rows[group_id]) for group_id in sorted(delivery.rows)]

    async def count(self, step: int) -> int:
        return int(await self._do("count", step))

    async def clear(self, step: int) -> None:
        await self._do("clear", step)

    async def _do(self, *request: Any, if_cancelled: Callable[[Any], Coroutine[Any, Any, Any]] = _answer) -> Any:
        reply = self._broker.do.remote(*request)
        try:
            return (await _answer(reply)).unwrap()
        except asyncio.CancelledError:
            await _settle(if_cancelled(reply))  # Otherwise the request could run after the caller's next one.
            raise


async def _settle(work: Coroutine[Any, Any, Any]) -> None:
    """Finish `work` for a caller that was cancelled. It goes on in the background if it is slow."""

    async def quietly() -> None:
        with suppress(RunError):
            await work

    task = asyncio.create_task(quietly())
    _settling.add(task)
    task.add_done_callback(_settling.discard)
    await asyncio.wait([task], timeout=_SETTLE_SECONDS)


def _group(row: dict[str, bytes]) -> Group:
    group: Group = pickle.loads(row[GROUP])
    for field in row.keys() - {GROUP}:
        for sample, value in zip(group.samples, pickle.loads(row[field]), strict=True):
            setattr(sample, field, value)
    return group
