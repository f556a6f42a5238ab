"""A run on Ray in words: where its processes go and what each needs, worked out with no cluster and no GPU."""

from collections import Counter
from dataclasses import replace
from itertools import groupby

import torch

from relax_backends.backend_config import BackendConfig
from relax_backends.hardware import GIB
from relax_backends.memory import Workload
from relax_backends.model.spec import ModelSpec
from relax_core import Layout, Placement

_NOUNS = {"actor": "trainer rank", "rollout": "engine"}


def describe_cluster(config: BackendConfig, layout: Layout, model: ModelSpec, work: Workload) -> dict[str, str]:
    trainer, engines = layout.roles["actor"], layout.roles["rollout"]
    memory = config.trainer.estimate_memory(config, _as_loaded(config, model, trainer.placement), work)
    served = _as_loaded(config, model, engines.placement)
    shards = config.engine.model_shards(config)
    weights = served.parameter_count * served.dtype.itemsize / shards
    sample = work.longest_generated * served.cache_bytes_per_token / min(shards, served.cache_shape[1])
    return {
        **_placement(config, layout),
        "Trainer": f"{config.trainer.describe(config, trainer.count)}; about {memory.peak / GIB:.1f} GiB "
        f"{_unit(trainer.placement)} ({memory.resident / GIB:.1f} weights and optimizer, "
        f"{memory.gradients / GIB:.1f} gradients, {memory.activations / GIB:.1f} activations)",
        "Engines": f"{config.engine.describe(config, shards)}; "
        f"about {weights / GIB:.1f} GiB of weights {_unit(engines.placement)}, and {sample / 2**20:,.0f} MiB of cache "
        f"for each sample of {work.longest_generated:,} tokens",
    }


def _unit(placement: Placement) -> str:
    return "a GPU" if placement.gpus else "a process"


def _as_loaded(config: BackendConfig, model: ModelSpec, placement: Placement) -> ModelSpec:
    if not placement.gpus:
        return model
    dtype = torch.float32 if config.dtype == "float32" else torch.bfloat16
    return replace(model, device=torch.device("cuda"), dtype=dtype)


def _placement(config: BackendConfig, layout: Layout) -> dict[str, str]:
    """On empty nodes as large as the largest replica in `resource`, each with every custom resource."""
    assert config.resource is not None
    size = max(layout.roles["rollout"].placement.gpus, *(gpus for _, gpus in config.resource.values()))
    node = {"GPU": size} | dict.fromkeys(config.node_resources.values(), 1)
    placed = layout.packed({str(index): node for index in range(layout.gpus())})
    if layout.shares_gpus:
        held = [(str(rank.node), str(index)) for index, rank in enumerate(placed["actor"])]
        placed["rollout"] = layout.borrowing(held)[: layout.roles["rollout"].count]
    taken: Counter[str] = Counter()
    nodes: dict[str, list[str]] = {}
    for role, placements in placed.items():
        if role == "rollout" and layout.shares_gpus:
            taken.clear()
        each, first = layout.roles[role].placement.gpus, 0
        for name, neighbours in groupby(placement.node for placement in placements):
            if name is not None:
                count = len(list(neighbours))
                who = _numbered(_NOUNS[role], first, count) if role in _NOUNS else role
                nodes.setdefault(name, []).append(f"{who} on {_numbered('GPU', taken[name], count * each)}")
                first += count
                taken[name] += count * each
    joiner = ", taking turns with " if layout.shares_gpus else ", "
    return {f"Node {name}": joiner.join(parts) for name, parts in nodes.items()}


def _numbered(noun: str, first: int, count: int) -> str:
    return f"{noun} {first}" if count == 1 else f"{noun}s {first}-{first + count - 1}"
