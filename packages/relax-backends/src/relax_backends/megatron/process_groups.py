"""Megatron's process groups, and this rank's place in them."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed
from torch.distributed import ProcessGroup

from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.layout import SIZE_SETTINGS
from relax_backends.megatron.library import parallel_state, tensor_parallel
from relax_backends.megatron.without_cuda import patch_cuda_calls
from relax_backends.trainer.ranks import Ranks
from relax_core import InputError, RunError


@dataclass(frozen=True, kw_only=True)
class ProcessGroups:
    world: Ranks
    timeout: timedelta
    tensor: ProcessGroup
    pipeline: ProcessGroup
    context: ProcessGroup
    data: ProcessGroup
    expert: ProcessGroup
    expert_tensor: ProcessGroup

    @property
    def is_first_stage(self) -> bool:
        return self.pipeline.rank() == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.rank() == self.pipeline.size() - 1

    @property
    def is_replica(self) -> bool:
        """Whether another rank reports the log-probs and the loss of the samples that this one works on."""
        return not (self.is_last_stage and self.tensor.rank() == self.context.rank() == 0)


def parallel_sizes(config: MegatronConfig) -> dict[str, int]:
    """By Megatron's names. An unset size for the experts' tensors follows that of the other layers."""
    return {name: getattr(config, name) or config.tensor_model_parallel_size for name in SIZE_SETTINGS.values()}


def init_process_groups(config: MegatronConfig, device: torch.device) -> ProcessGroups:
    """Create the groups. Megatron keeps them in globals, so all models of a process share a layout."""
    if (world := distributed.group.WORLD) is None:
        raise RunError("Megatron needs a process group. Call torch.distributed.init_process_group first.")
    if not torch.cuda.is_available():
        patch_cuda_calls()
    elif device.type != "cuda":
        raise InputError("device: Megatron uses a GPU whenever it sees one. Hide them with CUDA_VISIBLE_DEVICES=''.")
    # New groups do not inherit the timeout, and would wait 30 minutes for a dead rank. torch has no public getter.
    backend: Any = world._get_backend(device)
    timeout: timedelta = backend.options._timeout
    sizes = parallel_sizes(config)
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(
            **sizes, distributed_timeout_minutes=timeout / timedelta(minutes=1), create_gloo_process_groups=False
        )
        if device.type == "cuda":
            # Recomputation and attention switch generators even with dropout off.
            tensor_parallel.model_parallel_cuda_manual_seed(0)
    groups = ProcessGroups(
        world=Ranks(world, device),
        timeout=timeout,
        tensor=parallel_state.get_tensor_model_parallel_group(),
        pipeline=parallel_state.get_pipeline_model_parallel_group(),
        context=parallel_state.get_context_parallel_group(),
        data=parallel_state.get_data_parallel_group(),
        expert=parallel_state.get_expert_model_parallel_group(),
        expert_tensor=parallel_state.get_expert_tensor_parallel_group(),
    )
    created = (groups.tensor, groups.pipeline, groups.context, groups.expert, groups.expert_tensor)
    if [group.size() for group in created] != list(sizes.values()):
        raise RunError("This process already runs Megatron with other parallel sizes.")
    return groups
