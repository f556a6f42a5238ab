"""What the cluster's processes may write to the driver's terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

from ray._private import worker
from ray._private.ray_logging import global_worker_stdstream_dispatcher


@contextmanager
def role_output_only(session: str) -> Iterator[None]:
    """Show what this session's roles write, under their names, and nothing from Ray, Serve or other jobs."""
    dispatcher: Any = global_worker_stdstream_dispatcher
    dispatcher.add_handler(session, partial(_relay, session))
    try:
        # Replicas count as part of whichever job first started Serve on the cluster.
        with (
            patch.object(worker, "_worker_logs_enabled", False),
            patch.object(worker.global_worker, "_filter_logs_by_job", False),
        ):
            yield
    finally:
        dispatcher.remove_handler(session)


def _relay(session: str, batch: dict[str, Any]) -> None:
    actor = batch.get("actor_name") or ""
    if actor.startswith(f"ServeReplica:{session}"):
        stream, role = sys.stderr if batch["is_err"] else sys.stdout, actor.rpartition(":")[2]
        with suppress(OSError, ValueError, AttributeError):  # The terminal or the pipe is gone, or was never there.
            stream.write("".join(f"[{role}] {line}\n" for line in batch["lines"]))
            stream.flush()
