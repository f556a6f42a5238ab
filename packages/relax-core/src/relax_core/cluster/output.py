"""Forwarding the roles' output to the driver's terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ray._private.ray_logging import global_worker_stdstream_dispatcher


@contextmanager
def role_output_only(session: str) -> Iterator[None]:
    """Show what this session's roles write, under their names. `driver_overrides` hides all other output."""
    dispatcher: Any = global_worker_stdstream_dispatcher
    dispatcher.add_handler(session, partial(_forward, session))
    try:
        yield
    finally:
        dispatcher.remove_handler(session)


def _forward(session: str, batch: dict[str, Any]) -> None:
    actor = batch.get("actor_name") or ""
    if actor.startswith(f"ServeReplica:{session}"):
        stream, role = sys.stderr if batch["is_err"] else sys.stdout, actor.rpartition(":")[2]
        with suppress(OSError, ValueError, AttributeError):  # The stream is closed or missing.
            stream.write("".join(f"[{role}] {line}\n" for line in batch["lines"]))
            stream.flush()
