"""Megatron's process groups, and this rank's place in them."""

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


class ProcessGroups:
    """Creates the groups. Megatron keeps them in globals, so all models of a process share a layout."""

    def __init__(self, config: MegatronConfig, device: torch.device) -> None:
        if (world := distributed.group.WORLD) is None:
            raise RunError("Megatron needs a process group. Call torch.distributed.init_process_group first.")
        if not torch.cuda.is_available():
            patch_cuda_calls()
        elif device.type != "cuda":
            remedy = "Hide them with CUDA_VISIBLE_DEVICES=''"
            raise InputError(f"device: Megatron uses a GPU whenever it sees one. {remedy}.")
        # New groups do not inherit the timeout, and would wait 30 min for a dead rank. torch has no public getter.
        backend: Any = world._get_backend(device)
        timeout: timedelta = backend.options._timeout
        sizes, minutes = parallel_sizes(config), timeout / timedelta(minutes=1)
        if not parallel_state.model_parallel_is_initialized():
            parallel_state.initialize_model_parallel(
                **sizes, distributed_timeout_minutes=minutes, create_gloo_process_groups=False
            )
            if device.type == "cuda":
                # Recomputation and attention switch generators even with dropout off.
                tensor_parallel.model_parallel_cuda_manual_seed(0)
        self.world = Ranks(world, device)
        self.tensor: ProcessGroup = parallel_state.get_tensor_model_parallel_group()
        self.pipeline: ProcessGroup = parallel_state.get_pipeline_model_parallel_group()
        self.context: ProcessGroup = parallel_state.get_context_parallel_group()
        self.data: ProcessGroup = parallel_state.get_data_parallel_group()
        self.model = Ranks(self.tensor, device, [self.pipeline, self.context])
        """The ranks that split one copy of the model, and work on the same samples."""
        self.expert: ProcessGroup = parallel_state.get_expert_model_parallel_group()
        self.expert_tensor: ProcessGroup = parallel_state.get_expert_tensor_parallel_group()
        created = (self.tensor, self.pipeline, self.context, self.expert, self.expert_tensor)
        if [group.size() for group in created] != list(sizes.values()):
            raise RunError("This process already runs Megatron with other parallel sizes.")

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
