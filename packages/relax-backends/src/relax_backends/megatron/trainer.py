"""The trainer on Megatron Core."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, distributed

from relax_backends.config import TrainerConfig
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.forward import MegatronForward, run_pipeline
from relax_backends.megatron.gather import Select, WeightGatherer
from relax_backends.megatron.micro_batch import MicroBatch
from relax_backends.megatron.optimizer import ADAM_STATE, MegatronOptimizer
from relax_backends.megatron.shards import load_shards
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.checkpoint import Checkpoint, TrainerState, write_shard
from relax_backends.trainer.forward import scored_samples
from relax_backends.trainer.optimizer import require_finite
from relax_backends.trainer.ranks import LossAccumulator
from relax_backends.trainer.routing_replay import RoutingReplay, with_mismatch_share
from relax_backends.trainer.scoring import Scoring
from relax_core import Experts, Floats, InputError, Loss, NamedTensors, Sample


class MegatronTrainer(MegatronForward):
    """Implements `StreamingTrainer`. Most calls are collectives, and `weights` is one as it is consumed.

    Checkpoints are the torch trainer's, under Hugging Face names, so either trainer loads them, in any layout.
    """

    _trains = True
    _has_gradient = False
    """Whether the buffers hold a part of the next update's gradient."""

    def __init__(
        self, spec: ModelSpec, config: TrainerConfig, megatron: MegatronConfig, total_updates: int = 1
    ) -> None:
        if megatron.use_distributed_optimizer and config.optimizer != "adam":
            raise InputError("use_distributed_optimizer: Megatron's needs --optimizer adam.")
        super().__init__(spec, config, megatron)
        model = self._model
        self._optimizer = MegatronOptimizer(model, config, megatron, total_updates)
        if spec.dtype is not torch.float32:
            # Megatron made the master weights from the rounded parameters, so load them again in full precision.
            model.load_pretrained(self._optimizer.masters)
        self._trained = {local: shards for local, shards in model.shard_map.items() if local.requires_grad}
        self._parameters = WeightGatherer(self._trained, model.shapes, self._groups.world)
        self._masters = WeightGatherer(self._optimizer.masters, model.shapes, self._groups.world)

    def step(self, samples: Sequence[Sample], loss: Loss) -> dict[str, float]:
        totals = self._checked(self.backward(samples, loss))
        return totals | self._optimizer.step(has_gradient=any(sample.response_length for sample in samples))

    def accumulate(self, samples: Sequence[Sample], loss: Loss) -> dict[str, float]:
        return self._checked(self._backward_share(samples, loss, self._micro_batches(samples), reduces=False))

    def apply(self, samples: Sequence[Sample], loss: Loss, scale: float) -> dict[str, float]:
        try:
            # Megatron reduces the gradients in a pass's last micro-batch, so there has to be one.
            batches = self._micro_batches(samples) or ([[]] if self._has_gradient else [])
            totals = self._checked(self._backward_share(samples, loss, batches))
            self._optimizer.ddp.scale_gradients(torch.tensor(scale, device=self._model.spec.device))
            self._optimizer.prepare_gradients()
            return totals | self._optimizer.step(has_gradient=self._has_gradient)
        finally:
            self.discard()

    def discard(self) -> None:
        self._has_gradient = False

    def backward(self, samples: Sequence[Sample], loss: Loss) -> dict[str, Tensor]:
        """Give the master weights the gradient of `loss`, and return the loss and its diagnostics."""
        self._offload.require_awake()
        batches = self._pack(scored_samples(self._model.spec, samples), self.share.count)[self.share.index]
        try:
            totals = self._backward_share([sample for batch in batches for sample in batch], loss, batches)
        finally:
            self.discard()
        self._optimizer.prepare_gradients()
        return with_mismatch_share(totals, samples)

    def _checked(self, totals: dict[str, Tensor]) -> dict[str, float]:
        numbers = {name: float(total) for name, total in totals.items()}
        require_finite("loss", numbers["loss"], self._optimizer.updates)
        return numbers

    def _backward_share(
        self, samples: Sequence[Sample], loss: Loss, batches: Sequence[list[Sample]], *, reduces: bool = True
    ) -> dict[str, Tensor]:
        groups = self._groups
        accumulator = LossAccumulator(loss, groups.world, self._model.spec.device, replica=groups.is_replica)

        def finish(hidden: Tensor, batch: MicroBatch) -> Tensor:
            return accumulator.add(batch.samples, self._model.score(hidden, batch, Scoring.for_loss(loss)))

        if not self._has_gradient:
            self._optimizer.zero_grad()
        self._has_gradient |= bool(batches)
        with nullcontext() if reduces else self._optimizer.deferring_reduction():
            run_pipeline(self._model, batches, finish, replay := self._replay(samples), self._optimizer.ddp)
        return accumulator.totals(replay.counts() if replay else {})

    def log_probs_and_experts(
        self, samples: Sequence[Sample], temperature: float
    ) -> tuple[list[Floats], list[Experts]]:
        replay = RoutingReplay(self._model.spec, samples, self._groups.model, records=True)
        return self._log_probs(samples, temperature, replay), replay.experts(samples)

    def weights(self) -> NamedTensors:
        """The full trained tensors under their Hugging Face names, gathered one at a time."""
        self._offload.require_awake()
        return self._parameters.broadcast(Tensor.detach, self._model.spec.dtype, self._model.spec.device)

    def sleep(self) -> None:
        self._offload.discard(self._optimizer.gradient_buffers())
        super().sleep()

    def save(self, directory: Path) -> None:
        optimizer, world, dtype = self._optimizer, self._groups.world, self._model.spec.dtype
        weights = self._masters.gather_to_hosts(self._offload.readable, self._hosts)
        adam = {}
        if optimizer.adam_steps:
            adam = {f"{name}/step": torch.tensor(float(optimizer.adam_steps)) for name in weights}
            for kind in ADAM_STATE:
                gathered = self._masters.gather_to_hosts(partial(self._readable_state, kind), self._hosts)
                adam |= {f"{name}/{kind}": tensor for name, tensor in gathered.items()}
        with world.failing_together():
            state = TrainerState(weights=weights, optimizer=adam, updates=optimizer.updates, computed_dtype=dtype)
            write_shard(directory, state, world.rank, world.count)

    def load(self, directory: Path) -> None:
        self._offload.require_awake()
        model, optimizer = self._model, self._optimizer
        # Every rank checks every name and shape first, so that a bad checkpoint changes nothing.
        with self._groups.world.failing_together():
            checkpoint = Checkpoint(directory, self._model.spec)
            checkpoint.verify(self._groups.world.rank, self._groups.world.count)
            checkpoint.check_fits(model.spec, model.shapes)
            keys = set(checkpoint.optimizer_keys())
            if keys and keys != {f"{name}/{kind}" for name in model.shapes for kind in (*ADAM_STATE, "step")}:
                raise InputError(f"{directory} has Adam's state for only some of its weights.")
            adam_steps = max((int(checkpoint.read(key)) for key in keys if key.endswith("/step")), default=0)
        with self._groups.world.failing_together():
            load_shards(self._trained, checkpoint.read)
            if model.spec.dtype is not torch.float32:
                load_shards(optimizer.masters, checkpoint.read)
            optimizer.restart(checkpoint.updates, adam_steps)
            for kind in ADAM_STATE if optimizer.adam_steps else ():
                states = {optimizer.state(master, kind): shards for master, shards in optimizer.masters.items()}
                load_shards(states, partial(_read_state, checkpoint, kind))

    def local_weights(self) -> list[Tensor]:
        self._offload.require_awake()
        return list(self._trained)

    def weights_changed(self) -> None:
        """Nothing outlasts a pass."""

    def save_copies(self, directory: Path, copy_of: Select) -> None:
        world, copies = self._groups.world, self._parameters.gather_to_hosts(copy_of, self._hosts)
        with world.failing_together():
            write_shard(directory, TrainerState(weights=copies, optimizer={}, updates=0), world.rank, world.count)

    def load_copies(self, directory: Path, copy_of: Select) -> None:
        model, world = self._model, self._groups.world
        with world.failing_together():
            checkpoint = Checkpoint(directory, model.spec)
            checkpoint.verify(world.rank, world.count)
            checkpoint.check_shapes(model.spec, model.shapes)
            load_shards({copy_of(local): shards for local, shards in self._trained.items()}, checkpoint.read)

    @cached_property
    def _hosts(self) -> distributed.ProcessGroup:
        """Checkpoints are gathered in host memory, since another process may be using the GPUs at the time."""
        group: distributed.ProcessGroup = distributed.new_group(timeout=self._groups.timeout, backend="gloo")
        return group

    def _tensors(self) -> list[Tensor]:
        return [*super()._tensors(), *self._optimizer.tensors()]

    def _readable_state(self, kind: str, master: Tensor) -> Tensor:
        return self._offload.readable(self._optimizer.state(master, kind))


def _read_state(checkpoint: Checkpoint, kind: str, name: str, index: Sequence[slice]) -> Tensor:
    return checkpoint.read(f"{name}/{kind}", index)
