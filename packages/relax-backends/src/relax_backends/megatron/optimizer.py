"""Megatron's gradient buffers and optimizers, under the torch trainer's schedule, decay and clipping."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from relax_backends.config import TrainerConfig
from relax_backends.library_errors import blaming
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.library import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    OptimizerConfig,
    finalize_model_grads,
    get_megatron_optimizer,
)
from relax_backends.megatron.model import ModelShard
from relax_backends.megatron.options import configured
from relax_backends.megatron.pieces import Piece, narrowed
from relax_backends.trainer.optimizer import clip_gradients, learning_rate

MOMENTS = ("exp_avg", "exp_avg_sq")


class MegatronOptimizer:
    def __init__(self, model: ModelShard, config: TrainerConfig, megatron: MegatronConfig, total_updates: int) -> None:
        self.updates = 0
        self.adam_steps = 0
        """The updates that went into the moments. One with nothing to train does not."""
        self._config = config
        self._total_updates = total_updates
        options, is_distributed = megatron.megatron_options, megatron.use_distributed_optimizer
        buffers = {"use_distributed_optimizer": is_distributed, "grad_reduce_in_fp32": True}
        buffers_config = configured(DistributedDataParallelConfig, buffers, options)
        rule = {
            **config.model_dump(include={"optimizer", "lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps"}),
            "sgd_momentum": 0.0,
            "bf16": model.config.bf16,
            "params_dtype": model.config.params_dtype,
            "use_distributed_optimizer": is_distributed,
        }
        rule_config = configured(OptimizerConfig, rule, options)
        with blaming("Megatron refuses its optimizer's settings"):
            buffers_config.finalize()
            rule_config.validate()
        self.replicas = DistributedDataParallel(model.config, buffers_config, model.module)
        model.config.no_sync_func = self.replicas.no_sync
        model.config.finalize_model_grads_func = _sum_gradients
        self._chain = get_megatron_optimizer(rule_config, [self.replicas], use_gloo_process_groups=False)
        self.masters: dict[Tensor, list[Piece]] = {}
        """This rank's float32 weights: the parameters, copies of them, or runs of either."""
        self._rules: dict[Tensor, Any] = {}
        # Experts that are split unlike the other layers have an optimizer of their own.
        for link in (link for link in self._chain.chained_optimizers if not link.is_stub_optimizer):
            for master, pieces in _split_masters(link, model) if is_distributed else _whole_masters(link, model):
                self.masters[master], self._rules[master] = pieces, link.optimizer

    def zero_grad(self) -> None:
        self.replicas.zero_grad_buffer()
        self._chain.zero_grad()

    def adopt_gradients(self) -> None:
        """Hand the summed gradients to the masters."""
        self._chain.prepare_grads()

    def step(self, *, has_gradient: bool) -> dict[str, float]:
        grad_norm, rate = 0.0, learning_rate(self._config, self.updates, self._total_updates)
        if has_gradient:
            # In parts, as Megatron's own step would apply a gradient that is not finite.
            norm = torch.tensor(float(self._chain.get_grad_norm()))
            grad_norm = clip_gradients(self.masters, norm, self._config, self.updates)
            for group in self._chain.param_groups:
                group["lr"], group["weight_decay"] = rate, self._config.weight_decay * group["wd_mult"]
            self._chain.step_with_ready_grads()
            self.adam_steps += self._config.optimizer == "adam"
        self.updates += 1
        return {"grad_norm": grad_norm, "lr": rate}

    def moment(self, master: Tensor, kind: str) -> Tensor:
        moment: Tensor = self._rules[master].state[master][kind]
        return moment

    def restart(self, updates: int, adam_steps: int) -> None:
        """Set the counts. After any `adam_steps`, the moments exist and are zero, for the caller to fill."""
        self.updates, self.adam_steps = updates, adam_steps if self._config.optimizer == "adam" else 0
        for rule in set(self._rules.values()):
            rule.state.clear()
            # The fused optimizers of TransformerEngine and Apex count by group, and torch's by parameter.
            for group in rule.param_groups:
                group["step"] = self.adam_steps
        if self.adam_steps:
            for master, rule in self._rules.items():
                rule.state[master] = {kind: torch.zeros_like(master) for kind in MOMENTS}
                if isinstance(rule, torch.optim.AdamW):
                    rule.state[master]["step"] = torch.tensor(float(self.adam_steps))

    def tensors(self) -> list[Tensor]:
        """The masters and their state."""
        states = (rule.state.get(master, {}) for master, rule in self._rules.items())
        return [*self.masters, *(value for state in states for value in state.values() if isinstance(value, Tensor))]

    def gradient_buffers(self) -> list[Tensor]:
        return [buffer.grad_data for buffer in (*self.replicas.buffers, *self.replicas.expert_parallel_buffers)]


def _sum_gradients(chunks: list[Any], _tokens: Tensor, **options: Any) -> None:
    # Given the count of tokens, Megatron would divide by it.
    finalize_model_grads(chunks, None, **options)


def _whole_masters(link: Any, model: ModelShard) -> Iterator[tuple[Tensor, list[Piece]]]:
    parameters = {getattr(parameter, "main_param", parameter): parameter for parameter in model.holdings}
    return ((master, list(model.holdings[parameters[master]])) for master in link.get_parameters())


def _split_masters(link: Any, model: ModelShard) -> Iterator[tuple[Tensor, list[Piece]]]:
    groups = zip(
        link.model_float16_groups + link.model_fp32_groups,
        link.shard_fp32_from_float16_groups + link.shard_fp32_groups,
        strict=True,
    )
    for parameters, masters in groups:
        for parameter, master in zip(parameters, masters, strict=True):
            run = link._get_model_param_range_map(parameter)["param"]
            yield master, narrowed(model.holdings[parameter], run.start, run.end)
