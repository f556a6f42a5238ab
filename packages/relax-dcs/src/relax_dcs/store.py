"""A torch `Store` kept by the coordinator, in place of a `TCPStore`, which listens on every interface."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Self

from torch._C._distributed_c10d import Store

from relax_dcs.client import Client
from relax_dcs.errors import DcsError


class CoordinatorStore(Store):
    """Torch does not keep this Python object alive, so hold a reference for as long as its group exists.

    `check` is called while waiting, and raises to cancel.
    """

    def __init__(self, client: Client, prefix: str, check: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._client = client
        self._prefix = f"{prefix}/"
        self._check = check

    def set(self, key: str, value: str | bytes) -> None:
        self._client.call("put", key=self._prefix + key, value=_text(value))

    def get(self, key: str) -> bytes:
        return self._await([key], self._client.timeout)[0].encode("latin-1")

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._await(keys, timeout.total_seconds() if timeout else self._client.timeout)

    def check(self, keys: list[str]) -> bool:
        return None not in self._client.call("get", keys=[self._prefix + key for key in keys], wait=False)

    def add(self, key: str, value: int) -> int:
        return int(self._client.call("add", key=self._prefix + key, amount=value))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        change = {"expected": _text(expected_value), "value": _text(desired_value)}
        return str(self._client.call("swap", key=self._prefix + key, **change)).encode("latin-1")

    def delete_key(self, key: str) -> bool:
        return bool(self._client.call("delete", key=self._prefix + key))

    def clone(self) -> Self:
        return self

    def _await(self, keys: list[str], seconds: float) -> list[str]:
        deadline = time.monotonic() + seconds
        while True:
            values: list[str] = self._client.call("get", keys=[self._prefix + key for key in keys], wait=True)
            missing = [key for key, value in zip(keys, values, strict=True) if value is None]
            if not missing:
                return values
            self._check()
            if time.monotonic() > deadline:
                raise DcsError(
                    f"A rank of group {self._prefix} did not post {', '.join(missing)} within {seconds:g} s. "
                    "The key ends in that rank's number: read its log."
                )


def _text(value: str | bytes) -> str:
    return (value.encode() if isinstance(value, str) else value).decode("latin-1")
