"""The settings of the Megatron trainer, under Megatron's own names."""

from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from relax_core import Settings

_NEEDS = {
    "use_precision_aware_optimizer": "use_distributed_optimizer",
    "exp_avg_dtype": "use_precision_aware_optimizer",
    "exp_avg_sq_dtype": "use_precision_aware_optimizer",
    "optimizer_cpu_offload": "use_precision_aware_optimizer",
    "optimizer_offload_fraction": "optimizer_cpu_offload",
    "overlap_cpu_optimizer_d2h_h2d": "optimizer_cpu_offload",
}


class MegatronConfig(Settings):
    """Megatron"""

    train_backend: str = "torch"
    """torch trains any Hugging Face model, under FSDP2 on several GPUs. megatron needs --resource. One of
    --plugins may register another."""
    megatron_python: str | None = None
    """An interpreter that has Megatron, under which the command starts again. Unset: this one."""
    tensor_model_parallel_size: int = Field(1, gt=0, le=4096)
    """Ranks that share each layer's matrices."""
    pipeline_model_parallel_size: int = Field(1, gt=0, le=4096)
    """Stages that the layers are divided into."""
    context_parallel_size: int = Field(1, gt=0, le=4096)
    """Ranks that share each sequence."""
    expert_model_parallel_size: int = Field(1, gt=0, le=4096)
    """Ranks that share each layer's experts."""
    expert_tensor_parallel_size: int | None = Field(None, gt=0, le=4096)
    """Ranks that share each expert's matrices. Unset: --tensor-model-parallel-size."""
    sequence_parallel: bool = False
    """Split the activations between matmuls among the tensor-parallel ranks. Always on with experts."""
    use_distributed_optimizer: bool = False
    """Split master weights and optimizer state among the data-parallel ranks."""
    use_precision_aware_optimizer: bool = False
    """Let Adam keep the master weights and read the gradients in place. Needs --use-distributed-optimizer."""
    exp_avg_dtype: Literal["fp32", "bf16"] = "fp32"
    """The type of Adam's first moment under --use-precision-aware-optimizer."""
    exp_avg_sq_dtype: Literal["fp32", "bf16"] = "fp32"
    """The type of Adam's second moment under --use-precision-aware-optimizer."""
    optimizer_cpu_offload: bool = False
    """Keep master weights and Adam's state on the host, and update there. Needs --use-precision-aware-optimizer."""
    optimizer_offload_fraction: float = Field(1.0, gt=0, le=1)
    """The share of the weights that --optimizer-cpu-offload updates on the host."""
    overlap_cpu_optimizer_d2h_h2d: bool = False
    """Under --optimizer-cpu-offload, copy some tensors to and from the host while others are updated."""
    recompute_granularity: Literal["selective", "full"] | None = None
    """Recompute attention, or whole layers, in the backward pass. --gradient-checkpointing means full."""
    recompute_method: Literal["uniform", "block"] = "uniform"
    """Under full recomputation: every layer, or only the first of each stage."""
    recompute_num_layers: int = Field(1, gt=0)
    """Layers in each recomputed unit (uniform), or how many are recomputed (block)."""
    megatron_options: dict[str, JsonValue] = Field(default_factory=dict)
    """Other fields of Megatron's transformer, optimizer and data-parallel configs. Also as --megatron-NAME VALUE."""

    @model_validator(mode="after")
    def _check_megatron(self) -> Self:
        changed = [
            name for name in MegatronConfig.changed_in(self) if name not in ("train_backend", "megatron_python")
        ]
        if self.train_backend != "megatron" and changed:
            raise ValueError(f"{changed[0]} needs --train-backend megatron.")
        for name, needed in _NEEDS.items():
            if name in changed and not getattr(self, needed):
                raise ValueError(f"{name} needs --{needed.replace('_', '-')}.")
        if self.optimizer_cpu_offload and (narrow := [name for name in changed if name.startswith("exp_avg")]):
            raise ValueError(f"{narrow[0]}: under --optimizer-cpu-offload, Megatron keeps Adam's state in float32.")
        return self
