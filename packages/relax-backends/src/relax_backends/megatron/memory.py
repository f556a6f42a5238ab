"""The device memory estimate for the most loaded rank of a Megatron trainer."""

import math
from dataclasses import replace

from relax_backends.activations import generic_bytes
from relax_backends.config import TrainerConfig
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.families import HEAD
from relax_backends.megatron.layout import ParallelLayout
from relax_backends.memory import (
    LIBRARIES,
    MemoryEstimate,
    Workload,
    micro_batch_tokens,
    trained_count,
    trainer_estimate,
)
from relax_backends.model.adapters import adapter_shapes
from relax_backends.model.spec import ModelSpec


def megatron_estimate(
    spec: ModelSpec, trainer: TrainerConfig, megatron: MegatronConfig, work: Workload
) -> MemoryEstimate:
    layout, itemsize = ParallelLayout.of(megatron), spec.dtype.itemsize
    dense, experts, encoders = _parameters_of_a_rank(spec, layout)
    frozen = sum(sum(_parameters_of_a_rank(model, layout)) for model in (work.reference, *work.beside) if model)
    if spec.lora:
        frozen += dense + experts + encoders
        # One matrix of each pair is split by tensor parallelism, which this leaves out.
        experts = sum(math.prod(shape) for shape in adapter_shapes(spec).values() if len(shape) == 3)
        dense, experts = (
            (trained_count(spec) - experts) // layout.pipeline,
            experts // (layout.pipeline * layout.expert),
        )
    elif spec.freeze_encoders:
        frozen += encoders
    else:
        dense += encoders
    optimized = dense + experts
    if megatron.use_distributed_optimizer:
        stage = work.ranks // layout.pipeline
        optimized = dense * layout.tensor // stage + experts * layout.expert_shards // stage
    moments = sum(2 if kind == "bf16" else 4 for kind in (megatron.exp_avg_dtype, megatron.exp_avg_sq_dtype))
    # Under mixed precision there are float32 master weights too.
    state = (moments if trainer.optimizer == "adam" else 0) + (4 if itemsize < 4 else 0)
    offloaded = int(optimized * megatron.optimizer_offload_fraction) if megatron.optimizer_cpu_offload else 0

    # A stage holds as many micro-batches as there are stages, so the pipeline saves no activations.
    recomputes = trainer.gradient_checkpointing or (
        megatron.recompute_granularity == "full" and megatron.recompute_method == "uniform"
    )
    tokens = micro_batch_tokens(
        spec, trainer, replace(work, longest_trained=-(-work.longest_trained // layout.context))
    )
    activations = generic_bytes(spec, tokens, checkpointing=recomputes)
    estimate = MemoryEstimate(
        resident=LIBRARIES + work.reserved + itemsize * (dense + experts + frozen) + state * (optimized - offloaded),
        host=16 * offloaded,  # Masters, gradients and both moments.
        gradients=4 * (dense + experts),
        activations=activations // (layout.tensor if megatron.sequence_parallel or experts else 1),
    )
    if work.critic is None:
        return estimate
    # The first rank trains the whole critic with torch, while Megatron's gradient buffers stay in place.
    critic = trainer_estimate(
        work.critic, trainer, replace(work, reference=None, beside=(), critic=None, ranks=1, reserved=0)
    )
    return replace(
        estimate,
        resident=estimate.resident + critic.resident - LIBRARIES,
        activations=max(estimate.activations, critic.gradients + critic.activations),
    )


def _parameters_of_a_rank(spec: ModelSpec, layout: ParallelLayout) -> tuple[int, int, int]:
    """The dense, expert and encoder parameter counts of a rank whose stage has the embeddings or the head."""
    config, sizes = spec.text_config, {name: tensor.numel() for name, tensor in spec.skeleton.named_parameters()}
    table = config.vocab_size * config.hidden_size
    ends = table * (2 if HEAD in sizes else 1)
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    prefixes = spec.media_family.encoders if spec.media_family else ()
    encoders = sum(size for name, size in sizes.items() if name.startswith(prefixes))
    layers = spec.parameter_count - ends - experts - encoders
    dense = layers // layout.pipeline + (ends if layout.pipeline == 1 else table)
    return dense // layout.tensor, experts // (layout.pipeline * layout.expert_shards), encoders
