"""The coordinator's side of forming a process group: a barrier and a key-value store."""

import secrets
import threading
import time
from typing import Any

_LONG_POLL_SECONDS = 0.25
_STALE_SECONDS = 2.0


class Rendezvous:
    """Values are text. Clients send bytes as Latin-1."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._values: dict[str, str] = {}
        self._waiting: dict[tuple[str, int], dict[int, tuple[str, float]]] = {}
        self._admitted: dict[str, str] = {}

    def join(self, name: str, rank: int, size: int, ticket: str) -> dict[str, Any]:
        """Once all ranks are polling, gives them a fresh key prefix, so that a restarted group reads no stale keys."""
        with self._changed:
            now = time.monotonic()
            waiting = self._waiting.setdefault((name, size), {})
            for other, (_, seen) in list(waiting.items()):
                if now - seen > _STALE_SECONDS:
                    del waiting[other]
            if ticket not in self._admitted:
                waiting[rank] = (ticket, now)
            if len(waiting) == size:
                prefix = f"{name}/{secrets.token_hex(8)}"
                self._admitted.update({each: prefix for each, _ in waiting.values()})
                waiting.clear()
                self._changed.notify_all()
            self._changed.wait_for(lambda: ticket in self._admitted, _LONG_POLL_SECONDS)
            return {"prefix": self._admitted.pop(ticket, None), "present": list(waiting)}

    def put(self, key: str, value: str) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def get(self, keys: list[str], wait: bool) -> list[str | None]:
        with self._changed:
            self._changed.wait_for(lambda: all(key in self._values for key in keys), _LONG_POLL_SECONDS if wait else 0)
            return [self._values.get(key) for key in keys]

    def add(self, key: str, amount: int) -> int:
        with self._changed:
            total = int(self._values.get(key, 0)) + amount
            self.put(key, str(total))
            return total

    def swap(self, key: str, expected: str, value: str) -> str:
        with self._changed:
            if self._values.get(key, "") == expected:
                self.put(key, value)
            return self._values.get(key, expected)

    def delete(self, key: str) -> bool:
        with self._changed:
            return self._values.pop(key, None) is not None

    def clear(self, prefix: str) -> None:
        with self._changed:
            self._values = {key: value for key, value in self._values.items() if not key.startswith(prefix)}
