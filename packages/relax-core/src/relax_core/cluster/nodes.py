"""Questions to a cluster's nodes, which each answers in a task of its own. Calls block."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import ray
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from relax_core.cluster.applications import bundle, is_alive
from relax_core.cluster.directory import Address
from relax_core.cluster.session import current_cluster
from relax_core.errors import RunError
from relax_core.seams.runtime import Placement

Result = TypeVar("Result")

_VISIBLE_SECONDS = 3.0
"""A network file system may take a moment to show a new file."""
_ERRAND_SECONDS = 15


def where_it_runs(address: Address, errand: Callable[[int, float], Result]) -> Result | None:
    """Call `errand(pid, born)` on the process's node. It returns something false on a machine that has no such one."""
    with suppress(RayError):  # The node may be gone or cut off.
        if (result := errand(address.pid, address.born)) or address.node == ray.get_runtime_context().get_node_id():
            return result
        if is_alive(address.node):
            task: Any = ray.remote(errand)
            there = NodeAffinitySchedulingStrategy(address.node, soft=False)
            reply = task.options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote(
                address.pid, address.born
            )
            return cast(Result, ray.get(reply, timeout=_ERRAND_SECONDS))
    return None


def nodes_without_token(placements: Iterable[Placement]) -> list[str]:
    """The addresses of the nodes that could take one of these processes, and would let anyone call it."""
    return [address for address, has_token in _ask(placements, is_token_auth_enabled) if not has_token]


def nodes_missing(placements: Iterable[Placement], paths: Sequence[Path]) -> dict[Path, list[str]]:
    """For each path, the addresses of the nodes that could take one of these processes, and do not have it."""

    def absent() -> list[Path]:
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while (left := [path for path in paths if not os.access(path, os.F_OK)]) and time.monotonic() < deadline:
            time.sleep(0.1)
        return left

    missing: dict[Path, list[str]] = {}
    for address, its_missing in _ask(placements, absent):
        for path in its_missing:
            missing.setdefault(path, []).append(address)
    return missing


def _ask(placements: Iterable[Placement], question: Callable[[], Result]) -> list[tuple[str, Result]]:
    """Every node that fits is asked, as a process that restarts may land on any of them."""
    needs = [bundle(placement) for placement in placements]
    task: Any = ray.remote(lambda: question())
    asked = []
    for node in ray.nodes():  # type: ignore[no-untyped-call]
        if node["Alive"] and any(_fits(need, node["Resources"]) for need in needs):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            asked.append((node["NodeManagerAddress"], task.options(num_cpus=0, scheduling_strategy=there).remote()))
    answers = []
    for address, reply in asked:
        try:
            answers.append((address, ray.get(reply, timeout=current_cluster().start_timeout)))
        except RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise RunError(f"The node {address} could not run a task: {cause}\nCheck it with `ray status`.") from error
    return answers


def _fits(need: dict[str, float], resources: dict[str, float]) -> bool:
    return all(resources.get(name, 0) >= amount for name, amount in need.items())
