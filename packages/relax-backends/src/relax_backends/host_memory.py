"""Host memory: what a run's processes need of it, and what is left for a save's copy of the weights."""

from pathlib import Path

import psutil
import torch

from relax_backends.backend_config import BackendConfig
from relax_backends.hardware import available_host_memory, total_memory
from relax_backends.memory import LIBRARIES, MemoryEstimate, Workload, trained_count
from relax_backends.model.spec import ModelSpec

_MARGIN = 0.1
_GPU_LIBRARIES = 3 * LIBRARIES
"""The host's side of a process that uses CUDA."""


def spare_host_memory(config: BackendConfig, device: torch.device, estimate: MemoryEstimate, ranks: int) -> int:
    """The bytes that one trainer process can hold through the next steps, if its neighbours take as many."""
    if device.type == "cpu":
        # The next step takes its activations back, and the first update also the optimizer's state.
        held = psutil.Process().memory_info().rss
        returning, neighbours = max(estimate.peak - estimate.resident, estimate.peak - held), ranks
    else:
        returning = estimate.resident if config.offload_train else 0
        neighbours = max(1, min(ranks, len(list(Path("/dev").glob("nvidia[0-9]*"))) or ranks))
    free = available_host_memory() - _MARGIN * total_memory(torch.device("cpu"))
    return max(0, int(free / neighbours) - returning)


def trainer_host_bytes(config: BackendConfig, spec: ModelSpec, work: Workload) -> int:
    """For one rank. A save's copy is left out, since it is made only where there is room."""
    estimate = config.trainer.estimate_memory(config, spec, work)
    sent = spec.parameter_count if config.engine.runs_servers else trained_count(spec)
    syncing = _buckets(config, spec) + sent * spec.dtype.itemsize // work.ranks
    if spec.device.type == "cpu":
        return estimate.peak + estimate.host + syncing
    return _GPU_LIBRARIES + estimate.host + syncing + (estimate.resident - LIBRARIES if config.offload_train else 0)


def engine_host_bytes(config: BackendConfig, spec: ModelSpec, *, shares_gpus: bool) -> int:
    """For one engine, with all of its processes. A cache in host memory is left out, as it fills only with use."""
    weights = spec.parameter_count * spec.dtype.itemsize
    if spec.device.type == "cpu":
        return LIBRARIES + _buckets(config, spec) + weights
    # A server that gives up its GPUs keeps its weights in host memory meanwhile.
    asleep = weights * config.engine_gpus // config.engine.model_shards(config)
    is_offloaded = shares_gpus and config.engine.runs_servers
    return _GPU_LIBRARIES * config.engine_gpus + _buckets(config, spec) + asleep * is_offloaded


def frozen_host_bytes(spec: ModelSpec) -> int:
    """For a role with a whole model of its own, which passes through host memory on its way to a GPU."""
    return (LIBRARIES if spec.device.type == "cpu" else _GPU_LIBRARIES) + spec.parameter_count * spec.dtype.itemsize


def _buckets(config: BackendConfig, spec: ModelSpec) -> int:
    return 2 * min(config.update_weight_buffer_size, spec.parameter_count * spec.dtype.itemsize)
