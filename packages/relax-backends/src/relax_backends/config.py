"""The settings of the model, the trainer, the engine and LoRA."""

from typing import Literal, Self

from pydantic import Field, model_validator

from relax_core import Settings


class ModelConfig(Settings):
    """Model"""

    hf_checkpoint: str = Field(min_length=1)
    """A causal language model or a peft adapter: its folder, or its name on the hub, with an optional @revision."""
    adapter_base: str | None = None
    """The model under an adapter that --hf-checkpoint names. Unset: the one in its adapter_config.json."""
    ref_load: str | None = None
    """The reference model for KL terms. Unset: --hf-checkpoint."""
    chat_template: str | None = None
    """A Jinja file that replaces the tokenizer's chat template."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type that the model computes in and is exported in. auto is bfloat16 on GPUs that have it. Master weights
    are float32."""
    kernels: Literal["auto", "reference"] = "auto"
    """auto takes the fast path's tuned kernels, and on a GPU CUDA graphs. reference is plain torch, and slower."""
    freeze_encoders: bool = False
    """Train a multimodal model's language model alone. The encoders' features are then kept across steps."""
    feature_cache_gib: float = Field(2.0, ge=0, allow_inf_nan=False)
    """Host memory for the encoders' features of recent media, in each copy of the model."""


class TrainerConfig(Settings):
    """Trainer"""

    optimizer: Literal["adam", "sgd"] = "adam"
    """AdamW, or plain gradient descent with no momentum."""
    lr: float = Field(1e-6, ge=0)
    """The peak learning rate. The default is ten times higher with --lora-rank, and again for sft."""
    lr_decay_style: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls to --min-lr after the warm-up."""
    lr_warmup_iters: int = Field(0, ge=0)
    """Optimizer steps over which the rate rises to --lr."""
    min_lr: float = Field(0.0, ge=0)
    """The rate at the end of a decay."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay, on matrices only."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """Decay of Adam's mean gradient."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """Decay of Adam's mean squared gradient."""
    adam_eps: float = Field(1e-8, gt=0)
    """Added to Adam's denominator."""
    clip_grad: float = Field(1.0, ge=0)
    """The largest gradient norm. 0: no clipping."""
    max_tokens_per_gpu: int | None = Field(None, gt=0)
    """Tokens a micro-batch, shared prefixes counted once. A longer sample goes alone. Unset: 768 on a CPU, and on a
    GPU the most that fit, up to 16,384 (Megatron: 8,192)."""
    micro_batch_size: int | None = Field(None, gt=0)
    """The most samples in a micro-batch. Unset: as many as the token budget holds."""
    gradient_checkpointing: bool | None = None
    """Recompute each layer in the backward pass: far less memory for a third more time. Unset: only if the
    longest sample would not fit without (Megatron: off)."""

    def token_budget(self, device_type: str) -> int:
        return self.max_tokens_per_gpu or (768 if device_type == "cpu" else 8192)

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.lr_decay_style != "constant" and self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr}), so the rate would rise.")
        return self


class EngineConfig(Settings):
    """Engine"""

    max_running_requests: int = Field(256, gt=0)
    """The most responses generated at once. Unset, it is lower if a recurrent model's states would not fit."""
    max_prefill_tokens: int = Field(2048, gt=0)
    """New prompt tokens in one forward pass. A longer prompt is spread over several."""
    kv_cache_gib: float | None = Field(None, gt=0)
    """The cache's memory budget, past which requests wait or are pre-empted. Unset: on a GPU what the weights and the
    optimizer leave, and on a CPU 15% of the memory."""


class LoraConfig(Settings):
    """LoRA"""

    lora_rank: int = Field(0, ge=0, le=4096)
    """Train adapters of this rank, and leave the model's own weights alone. 0: train them all."""
    lora_alpha: float | None = Field(None, gt=0)
    """An adapter's output is scaled by alpha / rank. Unset: twice the rank."""
    lora_target_modules: tuple[str, ...] = ()
    """Which layers get adapters, by the ends of their names, such as q_proj, or experts for fused experts. Unset:
    all-linear, which is the language model's linear layers."""
    lora_export: Literal["adapter", "merged"] = "adapter"
    """What --save-hf writes: an adapter for peft, or a whole model with the adapters added to its weights."""

    @property
    def adapter_alpha(self) -> float:
        return self.lora_alpha or 2.0 * self.lora_rank
