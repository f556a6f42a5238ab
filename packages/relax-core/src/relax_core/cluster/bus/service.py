"""The bus's processes as a service, which is watched and restarted as a role's is."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import ray

from relax_core.cluster.bus.options import queue_config
from relax_core.cluster.bus.process import BUS, BusProcess
from relax_core.errors import InputError
from relax_core.seams.runtime import Placement, Runtime
from relax_core.service import RankedService, Service

_GPUS_FOR_A_UNIT = 64


def bus_service(
    runtime: Runtime, nodes: Mapping[str, Mapping[str, float]], storage: str, options: Mapping[str, Any], gpus: int = 0
) -> Service:
    """`nodes` has each node's resources. Unless `options` say otherwise, the storage units grow with the `gpus`."""
    config = queue_config(storage, options, units=max(1, -(-gpus // _GPUS_FOR_A_UNIT)))
    placements: Sequence[Placement] = [Placement(node=ray.get_runtime_context().get_node_id())]
    if storage == "SimpleStorage":
        section = config.backend.SimpleStorage
        unit = Placement(node_resource=(needed := section.required_node_resource))
        suitable = [replace(unit, node=node) for node, resources in nodes.items() if not needed or needed in resources]
        if not suitable:
            raise InputError(f"bus_options: required_node_resource is '{needed}', and no node of the cluster has it.")
        if section.num_data_storage_units > 1:
            placements = [*placements, *islice(cycle(suitable), section.num_data_storage_units)]
        elif needed:
            placements = suitable[:1]
    return RankedService(BUS, partial(BusProcess, config, secrets.token_bytes(32), runtime), runtime, placements)
