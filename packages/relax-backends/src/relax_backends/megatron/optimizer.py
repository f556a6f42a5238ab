"""Megatron's gradient buffers and optimizers, under the torch trainer's schedule, decay and clipping."""

from collections.abc import Iterator
from contextlib import contextmanager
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
from relax_backends.trainer.optimizer import clip_gradients, learning_rate

ADAM_STATE = ("exp_avg", "exp_avg_sq")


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
        }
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
        self._optimizers: dict[Tensor, Any] = {}
        # Experts that are split unlike the other layers have an optimizer of their own.
        masters_of = _distributed_masters if is_distributed else _replicated_masters
        for wrapper in (wrapper for wrapper in self._chained.chained_optimizers if not wrapper.is_stub_optimizer):
            for master, shards in masters_of(wrapper, model):
                self.masters[master], self._optimizers[master] = shards, wrapper.optimizer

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
            norm = torch.tensor(float(self._chained.get_grad_norm()))
            grad_norm = clip_gradients(self.masters, norm, self._config, self.updates)
            for group in self._chained.param_groups:
                group["lr"], group["weight_decay"] = rate, self._config.weight_decay * group["wd_mult"]
            self._chained.step_with_ready_grads()
            self.adam_steps += self._config.optimizer == "adam"
        self.updates += 1
        return {"grad_norm": grad_norm, "lr": rate}

    def state(self, master: Tensor, kind: str) -> Tensor:
        state: Tensor = self._optimizers[master].state[master][kind]
        return state

    def restart(self, updates: int, adam_steps: int) -> None:
        """Set the counts. After any `adam_steps`, the optimizer state is zeros, for the caller to fill."""
        self.updates, self.adam_steps = updates, adam_steps if self._config.optimizer == "adam" else 0
        for optimizer in set(self._optimizers.values()):
            optimizer.state.clear()
            # The fused optimizers of TransformerEngine and Apex count by group, and torch's by parameter.
            for group in optimizer.param_groups:
                group["step"] = self.adam_steps
        if self.adam_steps:
            for master, optimizer in self._optimizers.items():
                optimizer.state[master] = {kind: torch.zeros_like(master) for kind in ADAM_STATE}
                if isinstance(optimizer, torch.optim.AdamW):
                    optimizer.state[master]["step"] = torch.tensor(float(self.adam_steps))

    def tensors(self) -> list[Tensor]:
        """The masters and their state."""
        states = (optimizer.state.get(master, {}) for master, optimizer in self._optimizers.items())
        return [*self.masters, *(value for state in states for value in state.values() if isinstance(value, Tensor))]

    def gradient_buffers(self) -> list[Tensor]:
        return [buffer.grad_data for buffer in (*self.ddp.buffers, *self.ddp.expert_parallel_buffers)]


def _replicated_masters(wrapper: Any, model: ModelShard) -> Iterator[tuple[Tensor, list[Shard]]]:
    parameters = {getattr(parameter, "main_param", parameter): parameter for parameter in model.shard_map}
    return ((master, list(model.shard_map[parameters[master]])) for master in wrapper.get_parameters())


def _distributed_masters(wrapper: Any, model: ModelShard) -> Iterator[tuple[Tensor, list[Shard]]]:
    groups = zip(
        wrapper.model_float16_groups + wrapper.model_fp32_groups,
        wrapper.shard_fp32_from_float16_groups + wrapper.shard_fp32_groups,
        strict=True,
    )
    for parameters, masters in groups:
        for parameter, master in zip(parameters, masters, strict=True):
            span = wrapper._get_model_param_range_map(parameter)["param"]
            yield master, slice_shards(model.shard_map[parameter], span.start, span.end)
