"""One set of outside worlds, shared by training and evaluation."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from gsp_agents import Step
from gsp_agents.environment import Array
from gsp_agents.evaluation import Scorecard
from swarm_app.outside import ExperimentOver, OutsideWorlds

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Loan:
    card: Scorecard
    episodes: int
    report: Callable[[dict[str, float]], None]
    worlds: Array
    """[worlds]: true where one of its episodes is under way."""

    @property
    def wanted(self) -> int:
        return self.episodes - len(self.card) - int(self.worlds.sum())


class SharedWorlds:
    """The training loop's `Environment`, which lends whole episodes to evaluations and hides them from the loop.

    An evaluation gets the next episodes to begin. The next to end would be the short ones.
    """

    def __init__(self, worlds: OutsideWorlds, should_stop: Callable[[], bool]) -> None:
        self.spec = worlds.spec
        self._worlds, self._should_stop = worlds, should_stop
        self._loans: list[_Loan] = []
        self._between_episodes = np.ones(self.spec.worlds, bool)
        self._awaits_the_loop = np.zeros(self.spec.worlds, bool)
        self._after_a_gap = False

    @property
    def is_booked(self) -> bool:
        """Whether an evaluation has episodes still to begin."""
        return any(loan.wanted for loan in self._loans)

    def lend(self, policy: Callable[[Step], Array], episodes: int, report: Callable[[dict[str, float]], None]) -> None:
        """Book an evaluation. `report` gets its figures once its last episode, or the experiment, has ended."""
        count = self.spec.worlds
        self._loans.append(_Loan(Scorecard(policy, count), episodes, report, np.zeros(count, bool)))

    def finish_loans(self, stand_in: Callable[[Step], Array]) -> None:
        """Give up training and complete the evaluations. `stand_in` plays the episodes that none of them scores."""
        if len(ids := np.flatnonzero(self._awaits_the_loop)):
            self.send(ids, stand_in(Step.lost(self.spec, ids)))
        while self._loans:
            if step := self._route():
                self.send(step.world_ids, stand_in(step))

    def reset(self, seed: int, *, held_out: bool = False) -> None:
        self._after_a_gap = True

    def send(self, world_ids: Array, actions: Array) -> None:
        awaited = self._awaits_the_loop[world_ids]
        self._awaits_the_loop[world_ids] = False
        if awaited.any():
            self._worlds.send(world_ids[awaited], actions[awaited])

    def receive(self) -> Step:
        if self._after_a_gap:  # Whatever episodes the actor remembers are not these worlds' next ones.
            self._after_a_gap = False
            return Step.lost(self.spec, np.arange(self.spec.worlds))
        while not (step := self._route()):
            pass
        return step

    def state(self) -> dict[str, Array]:
        return {}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._after_a_gap = True

    def close(self) -> None:
        self._worlds.close()

    def _route(self) -> Step | None:
        """Answer the next step's lent rows, and return the others."""
        if self._should_stop():
            raise InterruptedError("the wait for a simulator was stopped")
        try:
            step = self._worlds.receive()
        except ExperimentOver:
            for loan in list(self._loans):
                self._settle(loan)
            raise
        ids, ended = step.world_ids, step.ended
        free = np.ones(len(ids), bool)
        for loan in list(self._loans):
            beginning = ids[free & self._between_episodes[ids] & ~step.interrupted]
            loan.worlds[beginning[: loan.wanted]] = True
            if (lent := loan.worlds[ids]).any():
                self._worlds.send(ids[lent], loan.card.answer(step.rows(lent)))
                loan.worlds[ids[ended]], free[lent] = False, False
            if len(loan.card) == loan.episodes:
                self._settle(loan)
        self._between_episodes[ids], self._awaits_the_loop[ids] = ended, free
        return step if free.all() else step.rows(free) if free.any() else None

    def _settle(self, loan: _Loan) -> None:
        self._loans.remove(loan)
        scored = len(loan.card)
        if scored < loan.episodes:
            logger.warning("The experiment ended after %d of an evaluation's %d episodes.", scored, loan.episodes)
        if scored:
            loan.report(loan.card.result().metrics | {"eval/episodes": scored})
