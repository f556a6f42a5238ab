"""One round of a step's sampling: which of the groups that its Producers finish are trained."""

import asyncio
from collections.abc import Collection, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from relax_core.config import RolloutConfig
from relax_core.ledger import Settlement
from relax_core.roles.producer import Finished, Producer
from relax_core.sample import Group
from relax_core.service import cancel_all, together


@dataclass
class SamplingRound:
    step: int
    config: RolloutConfig
    producers: Sequence[Producer]
    settlement: Settlement
    in_order: bool
    """Whether groups must also reach the bus's readers in issue order, and not only be chosen by it."""

    def __post_init__(self) -> None:
        self.seen: list[Group] = []
        self._finished: dict[int, Finished] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    async def run(self, numbers: Sequence[int], carried: Collection[int]) -> list[int]:
        """Settle groups until the step is full, and return the numbers that are left."""
        step, left, shares = self.step, dict.fromkeys(numbers), self._by_producer(numbers)
        try:
            await together(p.launch(step, own, set(own).intersection(carried)) for p, own in shares)
            asking = {self._spawn(producer.finished(step)): producer for producer, _ in shares}
            while left and self._room:
                for task in (await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                    self._tasks.remove(task)
                    found = task.result()
                    if producer := asking.pop(task, None):
                        self._finished |= {finished.number: finished for finished in found}
                        asking[self._spawn(producer.finished(step))] = producer
                orders = self._settle(left, carried)
                for producer, own in self._by_producer(orders):
                    self._spawn(producer.put(step, {number: orders[number] for number in own}))
            await cancel_all(asking)
            await together(self._tasks - asking.keys())
            if self.config.partial_rollout:
                await together(producer.interrupt(step, own) for producer, own in self._by_producer(left))
        finally:
            await cancel_all(self._tasks)
            await asyncio.gather(*(producer.end(step) for producer, _ in shares), return_exceptions=True)
        if not self.config.partial_rollout:
            places = {number: place for place, number in enumerate(numbers)}
            self.seen.sort(key=lambda group: places[group.id])
        return list(left)

    @property
    def _room(self) -> int:
        return self.config.rollout_batch_size - self.settlement.trained

    def _settle(self, left: dict[int, None], carried: Collection[int]) -> dict[int, int]:
        """Take finished groups out of `left`. Returns the `Group.order` of each that goes on the bus.

        Groups are chosen in issue order: the first to finish are the short ones, and differ between runs. One need not
        wait for earlier ones, though, if there is room for them all. Partial rollouts do take the first to finish, but
        wait for any group that has been interrupted before.
        """
        settlement, orders, unfinished = self.settlement, {}, 0
        for number in list(left):
            if unfinished >= self._room:
                break
            if (finished := self._finished.pop(number, None)) is None:
                if not self.config.partial_rollout or number in carried:
                    if self.in_order:
                        break
                    unfinished += 1
                continue
            del left[number]
            self.seen.append((scored := finished.result()).group)
            settlement.settled.append(number)
            if scored.filtered:
                settlement.filtered[scored.filtered] += 1
                continue
            orders[number] = settlement.trained + settlement.failed.total()
            if scored.failure is None:
                settlement.trained += 1
            else:
                settlement.failed[scored.failure] += 1
        return orders

    def _by_producer(self, numbers: Iterable[int]) -> list[tuple[Producer, list[int]]]:
        shares: dict[int, list[int]] = {}
        for number in numbers:
            shares.setdefault(number % len(self.producers), []).append(number)
        return [(self.producers[index], own) for index, own in shares.items()]

    def _spawn(self, call: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(call))
        return task
