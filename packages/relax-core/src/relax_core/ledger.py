"""What became of every prompt."""

from collections import Counter
from dataclasses import dataclass, field

from relax_core.curriculum.memory import MemoryUpdate

_MOST_REASONS = 100


@dataclass
class Settlement:
    """What one step did with the prompts that it was issued. It counts once the step has been trained."""

    issued: int = 0
    """One past the highest number that the step was issued."""
    settled: list[int] = field(default_factory=list)
    trained: int = 0
    filtered: Counter[str] = field(default_factory=Counter)
    failed: Counter[str] = field(default_factory=Counter)
    learned: MemoryUpdate | None = None
    """What the prompt sampler learned from them."""


@dataclass
class Ledger:
    """Prompts are numbered as they are issued. Each is trained, filtered, failed, or waiting to be issued again."""

    issued: int = 0
    waiting: list[int] = field(default_factory=list)
    trained: int = 0
    filtered: dict[str, int] = field(default_factory=dict)
    failed: dict[str, int] = field(default_factory=dict)

    def issue(self, count: int) -> list[int]:
        """The next prompts' numbers, those that were put back first."""
        again, self.waiting = self.waiting[:count], self.waiting[count:]
        first, self.issued = self.issued, self.issued + count - len(again)
        return again + list(range(first, self.issued))

    def put_back(self, numbers: list[int]) -> None:
        self.waiting = sorted(self.waiting + numbers)

    def after(self, step: Settlement) -> "Ledger":
        """Prompts that later steps are still working on count as waiting, so a resume issues them again."""
        unsettled = {*self.waiting, *range(self.issued, step.issued)}
        assert unsettled.issuperset(step.settled), "a prompt was settled twice"
        return Ledger(
            issued=max(self.issued, step.issued),
            waiting=sorted(unsettled.difference(step.settled)),
            trained=self.trained + step.trained,
            filtered=_added(self.filtered, step.filtered),
            failed=_added(self.failed, step.failed),
        )


def _added(counts: dict[str, int], more: Counter[str]) -> dict[str, int]:
    """A user's filter may word each prompt's reason differently, so those past a limit count as `other`."""
    total = Counter(counts)
    for reason, count in more.items():
        total[reason if reason in total or len(total) < _MOST_REASONS else "other"] += count
    return dict(total)
