"""The settings of the Megatron trainer, under Megatron's own names."""

from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from relax_core import Settings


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
        return self
