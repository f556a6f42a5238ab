"""Device memory estimates for training and generation, computed without loading weights."""

import math
from dataclasses import dataclass, replace

from relax_backends import plain_memory
from relax_backends.activations import fast_path_bytes
from relax_backends.config import EngineConfig, TrainerConfig
from relax_backends.engine.recurrent_states import SPARE_ROWS
from relax_backends.hardware import GIB, free_gpu_memory, total_memory
from relax_backends.kernels.delta_rule import WORKSPACE_BYTES
from relax_backends.kernels.shapes import DeltaRuleShape
from relax_backends.model.adapters import adapter_shapes
from relax_backends.model.policy import separable_layers
from relax_backends.model.spec import ModelSpec
from relax_core import InputError

_DEFAULT_CACHE_FRACTION = 0.15
LIBRARIES = GIB
"""What the libraries and compiled kernels take, with the gaps between allocations."""


def cache_tokens(spec: ModelSpec, config: EngineConfig) -> int:
    """How many tokens the engine's KV cache holds."""
    budget = config.kv_cache_gib * GIB if config.kv_cache_gib else _DEFAULT_CACHE_FRACTION * total_memory(spec.device)
    return min(int(budget) // spec.cache_bytes_per_token, config.max_running_requests * spec.context_length)


def cache_tokens_now(spec: ModelSpec, config: EngineConfig) -> int:
    """`cache_tokens`, or fewer if a GPU has less free than was planned. Any request that was accepted still fits."""
    tokens = cache_tokens(spec, config)
    if spec.device.type != "cuda":
        return tokens
    free = free_gpu_memory(spec.device) - engine_workspace(spec, config) - LIBRARIES
    return min(tokens, max(free // spec.cache_bytes_per_token, spec.context_length))


def engine_workspace(spec: ModelSpec, config: EngineConfig, tokens: int | None = None) -> int:
    """What generating takes besides the weights and the KV cache, which holds `tokens` or else is full."""
    if spec.plain_path_reason:
        return plain_memory.generating_bytes(spec, config, tokens or cache_tokens(spec, config))
    states = (config.max_running_requests + SPARE_ROWS) * spec.state_bytes
    if spec.device.type == "cpu":
        return states
    text = spec.text_config
    width = (spec.routing.top_k if spec.routing else 2) * 4 * text.hidden_size
    states += WORKSPACE_BYTES // 2 if states and spec.layout.of(DeltaRuleShape) else 0
    # Top-p sorts a float32 copy of the logits, both in the graphs and after a prefill.
    sampling = config.max_running_requests * (48 * text.vocab_size + 4 * spec.context_length)
    return int(states + sampling + 2 * config.max_prefill_tokens * width * spec.dtype.itemsize)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Lengths are in tokens, prompt included. `longest_trained` is 0 in a run that only evaluates.

    `ranks` is how many processes the trainer is sharded over. `beside` are other frozen models in the same process,
    such as a teacher or a judge, and `critic` is trained there. `reserved` is what else stays on the device, in bytes.
    """

    longest_trained: int
    longest_generated: int
    samples_per_step: int
    longest_prompt: int = 0
    inseparable: int = 1
    """How many of the longest samples one micro-batch may have to hold, as the sides of a pair."""
    reserved: int = 0
    reference: ModelSpec | None = None
    beside: tuple[ModelSpec, ...] = ()
    critic: ModelSpec | None = None
    ranks: int = 1
    shards_frozen: bool = False
    """The reference and the models `beside` are split over the ranks. Otherwise the first holds them whole."""
    copies_weights: bool = False
    """A copy of the trained weights takes the reference's place."""
    length_setting: str = "--rollout-max-response-len"
    """The flag that bounds `longest_trained`."""

    @property
    def trains(self) -> bool:
        return self.longest_trained > 0

    def without_training(self) -> "Workload":
        """The part of it that a process with only an engine has."""
        return replace(self, longest_trained=0, reference=None, beside=(), critic=None)


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """In bytes. Generation and training take turns, so only the larger of the two counts."""

    resident: int
    gradients: int = 0
    activations: int = 0
    cache: int = 0
    host: int = 0
    """What stays in host memory besides, such as an offloaded optimizer."""

    @property
    def peak(self) -> int:
        return self.resident + max(self.gradients + self.activations, self.cache)


def estimate_memory(spec: ModelSpec, trainer: TrainerConfig, engine: EngineConfig, work: Workload) -> MemoryEstimate:
    """For one process in which the trainer and the engine share a model."""
    if not work.longest_generated:
        return trainer_estimate(spec, trainer, work)
    tokens = cache_tokens(spec, engine)
    if spec.device.type == "cpu":  # A CPU commits only the pages that are used.
        tokens = min(tokens, engine.max_running_requests * work.longest_generated)
    generating = tokens * spec.cache_bytes_per_token + engine_workspace(spec, engine, tokens)
    return replace(trainer_estimate(spec, trainer, work), cache=generating)


def check_memory(spec: ModelSpec, trainer: TrainerConfig, engine: EngineConfig, work: Workload) -> MemoryEstimate:
    """Return the estimate if it fits, or raise an `InputError` that names the setting to change."""
    _check_cache(spec, engine, work)
    return _check_fit(estimate_memory(spec, trainer, engine, work), spec, trainer, work, "This job")


def check_trainer_memory(spec: ModelSpec, trainer: TrainerConfig, work: Workload, estimate: MemoryEstimate) -> None:
    """`check_memory` for one of `work.ranks` trainer processes, given its backend's `estimate`."""
    _check_fit(estimate, spec, trainer, work, "Each trainer rank", ", or give the actor more GPUs in --resource")


def check_engine_memory(spec: ModelSpec, engine: EngineConfig, work: Workload) -> MemoryEstimate:
    """`check_memory` for a process that only generates."""
    _check_cache(spec, engine, work)
    work, unused = work.without_training(), TrainerConfig()
    return _check_fit(estimate_memory(spec, unused, engine, work), spec, unused, work, "Each engine")


def trainer_estimate(spec: ModelSpec, trainer: TrainerConfig, work: Workload) -> MemoryEstimate:
    """For one process of the torch trainer, with the frozen models and the critic that `work` puts beside it."""
    frozen = [*filter(None, [work.reference]), *work.beside, *([] if work.trains else [spec])]
    parts, resident = [_frozen_estimate(model, trainer, work) for model in frozen], LIBRARIES + work.reserved
    if not work.trains:
        return MemoryEstimate(resident=resident + sum(part.resident for part in parts))
    if work.reference and work.copies_weights and work.ranks > 1:  # FSDP's ranks copy their float32 masters.
        parts[0] = replace(parts[0], resident=max(parts[0].resident, 4 * trained_count(spec) // work.ranks))
    parts.append(_training_estimate(spec, trainer, work))
    if work.critic:
        parts.append(_training_estimate(work.critic, trainer, replace(work, ranks=1), has_head=False))
    # The models take turns, and each frees its gradients and what it gathered.
    busiest = max(parts, key=lambda part: part.gradients + part.activations)
    return replace(busiest, resident=resident + sum(part.resident for part in parts))


def trained_count(spec: ModelSpec) -> int:
    """How many parameters training changes."""
    if spec.lora:
        return sum(map(math.prod, adapter_shapes(spec).values()))
    return spec.parameter_count - (_encoder_count(spec) if spec.freeze_encoders else 0)


def _frozen_estimate(spec: ModelSpec, trainer: TrainerConfig, work: Workload) -> MemoryEstimate:
    weights = spec.dtype.itemsize * spec.parameter_count
    if not (work.trains and work.shards_frozen):
        return MemoryEstimate(resident=weights)
    # A pass with no gradient keeps less than a checkpointed one.
    activations = activation_bytes(spec, trainer.with_derived(gradient_checkpointing=True), work)
    gathered = spec.dtype.itemsize * _gathered_parameters(spec)
    return MemoryEstimate(resident=weights // work.ranks, activations=gathered + activations)


def _training_estimate(
    spec: ModelSpec, trainer: TrainerConfig, work: Workload, *, has_head: bool = True
) -> MemoryEstimate:
    itemsize, trained = spec.dtype.itemsize, trained_count(spec)
    frozen = spec.parameter_count - (0 if spec.lora else trained)
    dropped = 0 if has_head else untied_head_count(spec)
    frozen, trained = (frozen - dropped, trained) if spec.lora else (frozen, trained - dropped)
    # Master weights and Adam's two state tensors are float32. Mixed precision adds a 16-bit copy of the weights.
    weights, gradients = (12 * trained + itemsize * frozen) // work.ranks, 4 * trained // work.ranks
    if work.ranks > 1:
        # FSDP holds the gathered weights and, if they are trained, their gradient and its float32 reduction buffer.
        gradients += (itemsize if spec.lora else 2 * itemsize + 4) * _gathered_parameters(spec)
    elif itemsize < 4:
        weights += itemsize * trained
    activations = activation_bytes(spec, trainer, work)
    return MemoryEstimate(resident=weights, gradients=gradients, activations=activations)


def _gathered_parameters(spec: ModelSpec) -> int:
    """The most parameters that FSDP gathers at once: embeddings, head, encoders, one layer and a prefetched one."""
    skeleton = spec.skeleton
    layers = separable_layers(skeleton.get_decoder() if spec.wrapper else skeleton)
    sizes = [sum(weight.numel() for weight in layer.parameters()) for layer in layers]
    return min(spec.parameter_count, spec.parameter_count - sum(sizes) + 2 * max(sizes, default=0))


def untied_head_count(spec: ModelSpec) -> int:
    config = spec.text_config
    is_tied = getattr(spec.architecture, "tie_word_embeddings", False)
    return 0 if is_tied else int(config.vocab_size * config.hidden_size)


def _encoder_count(spec: ModelSpec) -> int:
    return sum(weight.numel() for name, weight in spec.skeleton.named_parameters() if spec.is_in_an_encoder(name))


def _check_cache(spec: ModelSpec, engine: EngineConfig, work: Workload) -> None:
    if cache_tokens(spec, engine) < work.longest_generated:
        raise InputError(
            f"A sample of {work.longest_generated} tokens does not fit in the engine's cache of "
            f"{cache_tokens(spec, engine)}. Raise --kv-cache-gib, or lower --rollout-max-response-len."
        )


def _check_fit(
    estimate: MemoryEstimate, spec: ModelSpec, trainer: TrainerConfig, work: Workload, subject: str, or_else: str = ""
) -> MemoryEstimate:
    """`or_else` is further advice for when the weights alone are too large."""
    available = total_memory(spec.device)
    if estimate.peak <= available:
        return estimate
    if estimate.resident + estimate.gradients > available:
        kept = ", with what training keeps for each," if work.trains else ""
        advice = f"The weights{kept} are too large alone: choose a smaller --hf-checkpoint"
        advice += ", or train adapters with --lora-rank" if work.trains and not spec.lora else ""
        advice += or_else
        advice += ", or drop the KL term and so the reference model" if work.reference else ""
    elif estimate.resident + estimate.cache > available:
        advice = "Lower --kv-cache-gib" + (" or --max-running-requests" if spec.state_bytes else "")
    else:
        by_budget = micro_batch_tokens(spec, trainer, work) > work.inseparable * work.longest_trained
        advice = "Lower " + ("--max-tokens-per-gpu" if by_budget else work.length_setting)
        advice += "" if trainer.gradient_checkpointing else ", or set --gradient-checkpointing"
    raise InputError(
        f"{subject} needs about {estimate.peak / GIB:.1f} GiB of memory, and the {spec.device.type} has "
        f"{available / GIB:.1f} GiB. {advice}."
    )


def micro_batch_tokens(spec: ModelSpec, trainer: TrainerConfig, work: Workload) -> int:
    samples = trainer.micro_batch_size or work.samples_per_step
    row = plain_memory.row_tokens(spec, work.longest_trained) if spec.plain_path_reason else work.longest_trained
    return max(work.inseparable * row, min(trainer.token_budget(spec.device.type), samples * row))


def activation_bytes(spec: ModelSpec, trainer: TrainerConfig, work: Workload) -> int:
    tokens, checkpointing = micro_batch_tokens(spec, trainer, work), bool(trainer.gradient_checkpointing)
    if spec.plain_path_reason:
        return plain_memory.training_bytes(spec, tokens, work.longest_trained, checkpointing=checkpointing)
    # The micro-batches that continue a shared prompt get half of the budget, however long the prompt is.
    after_a_prompt = work.longest_prompt + trainer.token_budget(spec.device.type) // 2
    tokens = max(tokens, min(after_a_prompt, work.samples_per_step * work.longest_trained))
    return fast_path_bytes(spec, tokens, work.longest_trained, checkpointing=checkpointing, is_sharded=work.ranks > 1)
