"""AdamW or SGD on float32 master weights, with clipping and a schedule."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from relax_backends.config import TrainerConfig
from relax_backends.hardware import release_memory
from relax_backends.model.policy import Policy
from relax_core import RunError


def learning_rate(config: TrainerConfig, done: int, total: int) -> float:
    """The learning rate after `done` of `total` updates."""
    if done < config.lr_warmup_iters:
        return config.lr * (done + 1) / config.lr_warmup_iters
    progress = min(1.0, (done - config.lr_warmup_iters) / max(1, total - config.lr_warmup_iters))
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.min_lr + (config.lr - config.min_lr) * left[config.lr_decay_style]


def require_finite(what: str, value: float, done: int, *, is_critic: bool = False) -> None:
    """Raise RunError for update number `done + 1` unless `value` is finite."""
    if math.isfinite(value):
        return
    whose, rate = ("The critic's", "--critic-lr") if is_critic else ("The", "--lr")
    raise RunError(
        f"{whose} {what} in update {done + 1} is not finite ({value}), so the update was not applied. Resume with a "
        f"lower {rate} or with --dtype float32, and check any reward or loss of your own for extreme values."
    )


def clip_gradients(
    masters: Iterable[Tensor], norm: Tensor, config: TrainerConfig, done: int, *, is_critic: bool = False
) -> float:
    """Clip by the whole gradient's `norm`, which must be finite, and return it."""
    require_finite("gradient", grad_norm := float(norm), done, is_critic=is_critic)
    if 0 < config.clip_grad < grad_norm:
        torch.nn.utils.clip_grads_with_norm_(masters, config.clip_grad, norm)
    return grad_norm


@dataclass(eq=False)
class Optimizer:
    policy: Policy
    config: TrainerConfig
    total_updates: int
    global_norm: Callable[[Tensor], Tensor]
    """Turns the gradient norm of this rank's shards into the norm over all ranks."""
    is_critic: bool
    updates: int = 0

    def __post_init__(self) -> None:
        config, masters = self.config, list(self.policy.masters.values())
        groups = [
            {"params": [master for master in masters if master.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [master for master in masters if master.ndim <= 1], "weight_decay": 0.0},
        ]
        adam = partial(torch.optim.AdamW, betas=(config.adam_beta1, config.adam_beta2), eps=config.adam_eps)
        self._optimizer = torch.optim.SGD(groups) if config.optimizer == "sgd" else adam(groups, fused=True)

    def step(self) -> dict[str, float]:
        """Apply the gradients that have been accumulated."""
        masters = self.policy.masters
        gradients = [master.grad for master in masters.values() if master.grad is not None]
        for master in masters.values():
            # An unused encoder gets a zero gradient, so that all parameters share one Adam step count, as in Megatron.
            if gradients and master.grad is None:
                master.grad = torch.zeros_like(master)
        norm = self.global_norm(torch.nn.utils.get_total_norm(gradients))
        grad_norm = clip_gradients(masters.values(), norm, self.config, self.updates, is_critic=self.is_critic)
        rate = learning_rate(self.config, self.updates, self.total_updates)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        if self.config.optimizer == "adam" and not self._optimizer.state:
            # Adam's state would otherwise be scattered over the activations' blocks, which could then never be freed.
            release_memory(self.policy.spec.device)
        self._optimizer.step()
        self.policy.sync_from_masters()
        self.updates += 1
        return {"grad_norm": grad_norm, "lr": rate}

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def state(self) -> dict[str, Tensor]:
        """The optimizer state, keyed by `PARAMETER/KIND`."""
        return {
            f"{name}/{kind}": tensor
            for name, master in self.policy.masters.items()
            for kind, tensor in self._optimizer.state.get(master, {}).items()
        }

    def restore(self, tensors: dict[str, Tensor], updates: int) -> None:
        self.updates = updates
        self._optimizer.state.clear()
        if self.config.optimizer == "sgd":
            return
        for key, tensor in tensors.items():
            name, _, kind = key.rpartition("/")
            master = self.policy.masters[name]
            self._optimizer.state[master][kind] = tensor.to(master.device, copy=True)
