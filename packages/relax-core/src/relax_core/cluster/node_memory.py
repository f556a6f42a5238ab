"""Whether each node has the host memory for the processes that will be placed on it."""

from collections.abc import Mapping
from typing import Any

import ray
from ray._common.utils import get_system_memory
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from relax_core.cluster.session import Cluster
from relax_core.errors import InputError, RunError
from relax_core.layout import Layout

_GIB = 2**30


def check_host_memory(layout: Layout, cluster: Cluster, needs: Mapping[str, int]) -> None:
    """`needs` has the bytes of one process of each role."""
    needed = layout.host_memory(cluster.nodes, needs)
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}  # type: ignore[no-untyped-call]
    for node, total in _totals(list(needed), cluster.start_timeout).items():
        if needed[node] > total:
            raise InputError(
                f"resource: the processes on the node {addresses[node]} need about {needed[node] / _GIB:,.0f} GiB of "
                f"host memory, and it has {total / _GIB:,.0f} GiB. Spread the job over more nodes, or offload less: "
                "--offload-train, --optimizer-cpu-offload and colocated SGLang engines keep weights there."
            )


def _totals(nodes: list[str], timeout: float) -> dict[str, int]:
    """Each node's memory, or its container's limit. Ray's `memory` resource is only what was free at its start."""
    here = ray.get_runtime_context().get_node_id()
    task: Any = ray.remote(lambda: get_system_memory())
    asked = {
        node: task.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
        for node in nodes
        if node != here
    }
    try:
        return {
            node: ray.get(asked[node], timeout=timeout) if node in asked else get_system_memory() for node in nodes
        }
    except RayError as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise RunError(f"A node could not run a task: {cause}\nCheck it with `ray status`.") from error
