"""Megatron's gradient buffers and optimizers, under the torch trainer's schedule, decay and clipping."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from relax_backends.config import TrainerConfig
from relax_backends.library_errors import as_input_error
from relax_backends.megatron import library
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.model import ModelShard
from relax_backends.megatron.options import configured
from relax_backends.megatron.shards import Shard, slice_shards
from relax_backends.trainer.optimizer import learning_rate, require_finite

ADAM_STATE = ("exp_avg", "exp_avg_sq")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_OWN_SETTINGS = {"use_precision_aware_optimizer", "optimizer_cpu_offload", "overlap_cpu_optimizer_d2h_h2d"}


@dataclass(frozen=True)
class _Owner:
    """Where a master weight's gradient and state are."""

    given: Any
    """The tensor that Megatron gives the gradient to."""
    optimizer: Any
    key: Tensor
    """The tensor under which `optimizer` keeps the state."""


class MegatronOptimizer:
    def __init__(self, model: ModelShard, config: TrainerConfig, megatron: MegatronConfig, total_updates: int) -> None:
        self.updates = 0
        self.adam_steps = 0
        """Adam's step count. Unlike `updates`, it leaves out the updates that had nothing to train."""
        self._config = config
        self._total_updates = total_updates
        options, is_distributed = megatron.megatron_options, megatron.use_distributed_optimizer
        buffers = {"use_distributed_optimizer": is_distributed, "grad_reduce_in_fp32": True}
        ddp_config = configured(library.DistributedDataParallelConfig, buffers, options)
        settings = {
            **config.model_dump(include={"optimizer", "lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps"}),
            "sgd_momentum": 0.0,
            "bf16": model.config.bf16,
            "params_dtype": model.config.params_dtype,
            "use_distributed_optimizer": is_distributed,
            **megatron.model_dump(include=_OWN_SETTINGS),
            "optimizer_offload_fraction": megatron.optimizer_offload_fraction * megatron.optimizer_cpu_offload,
            "exp_avg_dtype": _DTYPES[megatron.exp_avg_dtype],
            "exp_avg_sq_dtype": _DTYPES[megatron.exp_avg_sq_dtype],
            # Checkpoints hold whole float32 masters, and not the half of each that bfloat16 lacks.
            "store_param_remainders": False,
            "pin_cpu_grads": model.spec.device.type == "cuda",
        }
        self._megatron = megatron
        self.has_copies = model.spec.dtype is not torch.float32 or megatron.optimizer_cpu_offload
        """Whether any master weight has memory of its own."""
        optimizer_config = configured(library.OptimizerConfig, settings, options)
        with as_input_error("Megatron refuses its optimizer's settings"):
            ddp_config.finalize()
            optimizer_config.validate()
        self.ddp = library.DistributedDataParallel(model.config, ddp_config, model.module)
        model.config.no_sync_func = self.ddp.no_sync
        # The token count is withheld, because Megatron would divide the gradients by it.
        finalize = library.finalize_model_grads
        model.config.finalize_model_grads_func = lambda chunks, _, **rest: finalize(chunks, None, **rest)
        self._chained = library.get_megatron_optimizer(optimizer_config, [self.ddp], use_gloo_process_groups=False)
        self.masters: dict[Tensor, list[Shard]] = {}
        """This rank's float32 weights: the parameters, copies of them, or slices of either."""
        self._owners: dict[Tensor, _Owner] = {}
        # Experts that are split unlike the other layers have an optimizer of their own.
        masters_of = _distributed_masters if is_distributed else _replicated_masters
        for wrapper in (wrapper for wrapper in self._chained.chained_optimizers if not wrapper.is_stub_optimizer):
            owner_of = self._owner_in(wrapper.optimizer)
            for given, shards in masters_of(wrapper, model):
                master, owner = owner_of(given)
                self.masters[master], self._owners[master] = shards, owner

    def zero_grad(self) -> None:
        self.ddp.zero_grad_buffer()
        self._chained.zero_grad()

    @contextmanager
    def deferring_reduction(self) -> Iterator[None]:
        """Backward passes in the block only add to this rank's buffers. The next one outside it reduces them all."""
        config = self.ddp.config
        hooks = config.no_sync_func, config.finalize_model_grads_func
        config.no_sync_func = config.finalize_model_grads_func = None
        try:
            with self.ddp.no_sync():
                yield
        finally:
            config.no_sync_func, config.finalize_model_grads_func = hooks

    def prepare_gradients(self) -> None:
        """Copy the reduced gradients to the master weights."""
        self._chained.prepare_grads()

    def step(self, *, has_gradient: bool) -> dict[str, float]:
        grad_norm, rate = 0.0, learning_rate(self._config, self.updates, self._total_updates)
        if has_gradient:
            # Megatron's own `step` is avoided, because it would apply a gradient that is not finite.
            require_finite("gradient", grad_norm := float(self._chained.get_grad_norm()), self.updates)
            if self.masters and 0 < self._config.clip_grad < grad_norm:
                torch._foreach_mul_(
                    list(map(self.gradient, self.masters)), self._config.clip_grad / (grad_norm + 1e-6)
                )
            for group in self._chained.param_groups:
                group["lr"], group["weight_decay"] = rate, self._config.weight_decay * group["wd_mult"]
            self._chained.step_with_ready_grads()
            self.adam_steps += self._config.optimizer == "adam"
        self.updates += 1
        return {"grad_norm": grad_norm, "lr": rate}

    def gradient(self, master: Tensor) -> Tensor:
        """After `prepare_gradients`. A precision-aware optimizer's is not `master.grad`, and may be elsewhere."""
        given = self._owners[master].given
        gradient: Tensor = given.decoupled_grad if self._megatron.use_precision_aware_optimizer else given.grad
        return gradient

    def state(self, master: Tensor, kind: str) -> Tensor:
        owner = self._owners[master]
        state: Tensor = owner.optimizer.state[owner.key][kind]
        return state

    def restart(self, updates: int, adam_steps: int) -> None:
        """Set the counts. After any `adam_steps`, the optimizer has state, for the caller to fill."""
        self.updates, self.adam_steps = updates, adam_steps if self._config.optimizer == "adam" else 0
        # The fused optimizers of TransformerEngine and Apex count by group, and torch's by parameter.
        for group in self._chained.param_groups:
            group["step"] = self.adam_steps
        for master, owner in self._owners.items():
            # What exists is kept: an optimizer that owns its masters has them here, and chooses its state's type.
            state = owner.optimizer.state[owner.key]
            for kind in ADAM_STATE:
                if kind in state:
                    state[kind].zero_()
                elif self.adam_steps:
                    state[kind] = torch.zeros_like(master)
            if state and isinstance(owner.optimizer, torch.optim.AdamW):
                device = master.device if self._megatron.optimizer_cpu_offload else "cpu"  # Only then is it fused.
                state["step"] = torch.tensor(float(self.adam_steps), device=device)

    def tensors(self) -> list[Tensor]:
        """The masters and their state."""
        states = (owner.optimizer.state.get(owner.key, {}) for owner in self._owners.values())
        return [*self.masters, *(value for state in states for value in state.values() if isinstance(value, Tensor))]

    def gradient_buffers(self) -> list[Tensor]:
        return [buffer.grad_data for buffer in (*self.ddp.buffers, *self.ddp.expert_parallel_buffers)]

    def _owner_in(self, optimizer: Any) -> Callable[[Tensor], tuple[Tensor, _Owner]]:
        """Finds the float32 master of each tensor that Megatron gave to `optimizer`."""
        parts = getattr(optimizer, "sub_optimizers", ())
        part_of = {master: part for part in parts for group in part.param_groups for master in group["params"]}

        def owner_of(given: Tensor) -> tuple[Tensor, _Owner]:
            if self._megatron.optimizer_cpu_offload:
                master = optimizer.param_to_inner_param[given]
                return master, _Owner(given, part_of[master], master)
            master = given
            if self._megatron.use_precision_aware_optimizer:
                # TransformerEngine's Adam would make the masters in its first step, from the rounded weights.
                optimizer.initialize_state(given, store_param_remainders=False)
                master = given if given.dtype is torch.float32 else optimizer.state[given]["master_param"]
            return master, _Owner(given, optimizer, given)

        return owner_of


def _replicated_masters(wrapper: Any, model: ModelShard) -> Iterator[tuple[Tensor, list[Shard]]]:
    parameters = {getattr(parameter, "main_param", parameter): parameter for parameter in model.shard_map}
    return ((master, list(model.shard_map[parameters[master]])) for master in wrapper.get_parameters())


def _distributed_masters(wrapper: Any, model: ModelShard) -> Iterator[tuple[Tensor, list[Shard]]]:
    # A precision-aware optimizer is given slices of the 16-bit parameters themselves.
    is_aware = wrapper.config.use_precision_aware_optimizer
    narrow = wrapper.shard_float16_groups if is_aware else wrapper.shard_fp32_from_float16_groups
    groups = zip(
        wrapper.model_float16_groups + wrapper.model_fp32_groups, narrow + wrapper.shard_fp32_groups, strict=True
    )
    for parameters, masters in groups:
        for parameter, master in zip(parameters, masters, strict=True):
            span = wrapper._get_model_param_range_map(parameter)["param"]
            yield master, slice_shards(model.shard_map[parameter], span.start, span.end)
