"""What became of every prompt."""

from collections import Counter
from dataclasses import dataclass, field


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

    def settle(self, trained: int, filtered: Counter[str], failed: Counter[str]) -> None:
        self.trained += trained
        self.filtered = dict(filtered + Counter(self.filtered))
        self.failed = dict(failed + Counter(self.failed))
