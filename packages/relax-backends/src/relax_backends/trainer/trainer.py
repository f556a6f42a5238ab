"""The trainer for one device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from relax_backends.config import TrainerConfig
from relax_backends.model.adapters import initial_adapters, merged_matrices
from relax_backends.model.policy import Policy
from relax_backends.trainer.checkpoint import Checkpoint, TrainerState
from relax_backends.trainer.forward import TorchForward
from relax_backends.trainer.optimizer import Optimizer, require_finite
from relax_backends.trainer.ranks import accumulate_metrics
from relax_backends.trainer.routing_replay import with_mismatch_share
from relax_backends.trainer.scoring import Scoring
from relax_backends.trainer.snapshot import RankSnapshot
from relax_core import Floats, LogProbModel, Loss, NamedTensors, Sample, Share
from relax_dcs import Shards


class TorchTrainer(TorchForward):
    """Implements `StreamingTrainer`. `total_updates` is the length of the learning-rate schedule."""

    _is_critic = False
    _is_policy = True
    share = Share()

    def __init__(self, policy: Policy, config: TrainerConfig, total_updates: int = 1) -> None:
        super().__init__(policy, config)
        self._optimizer = Optimizer(policy, config, total_updates, self._global_norm, is_critic=self._is_critic)
        if config.gradient_checkpointing:
            policy.enable_checkpointing()

    def step(self, samples: Sequence[Sample], loss: Loss) -> dict[str, float]:
        try:
            return self._checked(self.backward(samples, loss)) | self._optimizer.step()
        finally:
            self.discard()

    def accumulate(self, samples: Sequence[Sample], loss: Loss) -> dict[str, float]:
        return self._checked(self._backward_share(samples, loss))

    def apply(self, samples: Sequence[Sample], loss: Loss, scale: float) -> dict[str, float]:
        try:
            totals = self.accumulate(samples, loss)
            for master in self._policy.masters.values():
                if master.grad is not None and scale != 1:
                    master.grad.mul_(scale)
            return totals | self._optimizer.step()
        finally:
            self.discard()

    def discard(self) -> None:
        self._optimizer.zero_grad()

    def backward(self, samples: Sequence[Sample], loss: Loss) -> dict[str, Tensor]:
        """Add the gradient of `loss` to the master weights, and return the loss and its diagnostics."""
        return with_mismatch_share(self._backward_share(self._share_of(samples), loss), samples)

    def _share_of(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """This rank's part of samples that every rank was given."""
        return samples

    def _checked(self, totals: dict[str, Tensor]) -> dict[str, float]:
        numbers = {name: float(total) for name, total in totals.items()}
        require_finite("loss", numbers["loss"], self._optimizer.updates, is_critic=self._is_critic)
        return numbers

    def _backward_share(self, samples: Sequence[Sample], loss: Loss) -> dict[str, Tensor]:
        totals = {"loss": torch.zeros((), device=self._device)}
        replay = self._replay(samples)
        for batch, scores in self.micro_batches(samples, Scoring.for_loss(loss), replay):
            value, diagnostics = loss(batch, *scores)
            value.backward()
            accumulate_metrics(totals, value, diagnostics)
        return totals | (replay.counts() if replay else {})

    def weights(self) -> NamedTensors:
        """The trained weights. Under LoRA, these are only the adapters."""
        self._offload.require_awake()
        return self._policy.weights()

    def shards(self) -> Iterable[tuple[str, Tensor | Shards]]:
        """This rank's part of `weights`, for the weight sync. They are the live tensors, not copies."""
        return self.weights()

    def merged_weights(self) -> NamedTensors:
        """For an engine with no adapters: each adapted matrix with its adapter merged in, by Hugging Face name."""
        self._offload.require_awake()
        return merged_matrices(self._policy.spec, self._policy.module, self._policy.parameters)

    def base(self) -> LogProbModel:
        """The model as it was before LoRA training, as a reference model that shares this trainer's weights."""
        if self._policy.spec.lora is None:
            raise ValueError("Without LoRA, training changes the base model's own weights.")
        return _InitialPolicy(self._policy.module, self)

    def sleep(self) -> None:
        """Offload the weights and optimizer state. An engine that shares the policy must not run until `wake`."""
        self._offload.to_host([*self._policy.tensors(), *self._optimizer.state().values()])

    def wake(self) -> None:
        self._offload.restore()

    def save(self, directory: Path) -> None:
        self.snapshot().write(directory)

    def snapshot(self) -> RankSnapshot:
        policy, lora = self._policy, self._policy.spec.lora
        state = TrainerState(
            weights={name: self._offload.readable(master) for name, master in policy.masters.items()},
            optimizer={key: self._offload.readable(tensor) for key, tensor in self._optimizer.state().items()},
            updates=self._optimizer.updates,
            lora_alpha=lora.adapter_alpha if lora else None,
            computed_dtype=policy.spec.dtype,
        )
        return RankSnapshot(state, policy.rank, policy.world_size, self._offload.is_host_copy())

    def load(self, directory: Path) -> None:
        self._offload.require_awake()
        # Everything is read and checked first, so that a bad checkpoint changes nothing.
        state = self._read(directory)
        with torch.no_grad():
            for name, master in self._policy.masters.items():
                master.copy_(state.weights[name])
        self._policy.sync_from_masters()
        self._optimizer.restore(state.optimizer, state.updates)

    def local_weights(self) -> list[Tensor]:
        self._offload.require_awake()
        return list(self._policy.local_weights.values())

    def weights_changed(self) -> None:
        self._policy.backbone.weights_changed()

    def snapshot_copies(self, copy_of: Callable[[Tensor], Tensor]) -> RankSnapshot:
        policy = self._policy
        copies = {name: copy_of(weight) for name, weight in policy.local_weights.items()}
        return RankSnapshot(TrainerState(weights=copies, optimizer={}, updates=0), policy.rank, policy.world_size)

    def load_copies(self, directory: Path, copy_of: Callable[[Tensor], Tensor]) -> None:
        policy, checkpoint = self._policy, Checkpoint(directory, self._policy.spec)
        checkpoint.verify(policy.rank, policy.world_size)
        checkpoint.check_shapes(policy.spec, policy.shapes)
        for name, rows in policy.rows.items():
            copy_of(policy.local_weights[name]).copy_(checkpoint.read(name, [rows]))

    def _read(self, directory: Path) -> TrainerState:
        checkpoint = Checkpoint(directory, self._policy.spec)
        checkpoint.verify(self._policy.rank, self._policy.world_size)
        checkpoint.check_fits(self._policy.spec, self._policy.shapes)
        return checkpoint.state(self._policy.rows)

    def _global_norm(self, local: Tensor) -> Tensor:
        """The gradient's norm, given that of this process's rows."""
        return local


@dataclass(frozen=True)
class _InitialPolicy:
    """The adapters are reset only within a call, so others may share the module if they share the device's thread."""

    module: nn.Module
    model: LogProbModel

    def log_probs(self, samples: Sequence[Sample], temperature: float) -> list[Floats]:
        with initial_adapters(self.module):
            free = [replace(sample, routed_experts=None, sampling_mask=None) for sample in samples]
            return self.model.log_probs(free, temperature)
