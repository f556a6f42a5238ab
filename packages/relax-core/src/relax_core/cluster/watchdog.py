"""Watches the processes of Ray that the driver cannot do without. Calls to them block, so this runs on threads."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import ray

from relax_core.cluster import applications

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_PING_SECONDS = 1.0
_ESSENTIAL = {"gcs_server": "Ray's head", "raylet": "Ray's process on the driver's node"}


@contextmanager
def watching_ray(timeout: float) -> Iterator[None]:
    """Restart Serve's controller if it freezes, and end this process if Ray's head or its own node is lost."""
    ended = threading.Event()
    for watch in (_watch_head, _watch_serve):
        threading.Thread(target=watch, args=(timeout, ended), name="ray-watchdog", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _watch_head(timeout: float, ended: threading.Event) -> None:
    worker: Any = ray._private.worker.global_worker
    gcs, node, own_node = worker.gcs_client, worker.node, worker.current_node_id

    def ping() -> None:
        if not gcs.check_alive([own_node], timeout)[0] and not ended.is_set():
            _quit("Ray has given up the driver's node")

    def check_children() -> None:
        for kind, process in node.dead_processes():  # The driver has them only on a private cluster.
            if kind in _ESSENTIAL:
                _quit(f"{_ESSENTIAL[kind]} has ended with code {process.returncode}")

    while not ended.wait(_PING_SECONDS):
        if _is_silent(ping, timeout, ended, check_children):
            _quit(f"Ray's head has not answered for {timeout:g} s (--heartbeat-timeout)")


def _watch_serve(timeout: float, ended: threading.Event) -> None:
    patience = applications.START_PATIENCE * timeout  # It may be starting, or starting again.
    while not ended.wait(_PING_SECONDS):
        if _is_silent(applications.ping_controller, patience, ended):
            logger.warning("Ray Serve's controller has not answered for %g s, and is restarted.", patience)
            applications.restart_controller()


def _is_silent(
    ping: Callable[[], None], seconds: float, ended: threading.Event, each_tick: Callable[[], None] = lambda: None
) -> bool:
    """It counts ticks, not the clock, so that a driver that was suspended blames nobody for it."""
    done = threading.Event()

    def keep_pinging() -> None:
        while not (done.is_set() or ended.is_set()):
            with suppress(Exception):  # Only an answer counts, however the lack of one is reported.
                ping()
                done.set()
            done.wait(_TICK_SECONDS)

    threading.Thread(target=keep_pinging, name="ray-ping", daemon=True).start()
    try:
        for _ in range(max(1, round(seconds / _TICK_SECONDS))):
            each_tick()
            if done.wait(_TICK_SECONDS) or ended.is_set():
                return False
        return True
    finally:
        done.set()


def _quit(cause: str) -> NoReturn:
    """No call to Ray would return now, not even to shut down, and Ray itself would end the process a minute later."""
    try:
        logger.error("%s. The run keeps its last checkpoint: continue it with --load.", cause)
    finally:
        os._exit(1)
