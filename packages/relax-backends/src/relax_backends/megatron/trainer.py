"""The trainer on Megatron Core."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from relax_backends.config import TrainerConfig
from relax_backends.megatron.adapters import Adapters
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.forward import MegatronForward, run_pipeline
from relax_backends.megatron.gather import Select, WeightGatherer
from relax_backends.megatron.micro_batch import MicroBatch
from relax_backends.megatron.optimizer import ADAM_STATE, MegatronOptimizer
from relax_backends.megatron.saving import OwnBlocks
from relax_backends.megatron.shards import load_shards
from relax_backends.model.adapters import is_adapted
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.blocks import block_key
from relax_backends.trainer.checkpoint import Checkpoint, TrainerState
from relax_backends.trainer.forward import scored_samples
from relax_backends.trainer.optimizer import require_finite
from relax_backends.trainer.ranks import LossAccumulator
from relax_backends.trainer.routing_replay import RoutingReplay, with_mismatch_share
from relax_backends.trainer.scoring import Scoring
from relax_backends.trainer.snapshot import RankSnapshot
from relax_core import Experts, Floats, InputError, LogProbModel, Loss, NamedTensors, Sample
from relax_dcs import Shards


class MegatronTrainer(MegatronForward):
    """Implements `StreamingTrainer`. Passes and updates are collectives, and `weights` is one as it is consumed.

    Checkpoints have Hugging Face's names, so either trainer loads them, in any layout.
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
        if self._optimizer.has_copies:
            # Megatron made the master weights from the rounded parameters, so load them again in full precision.
            model.load_pretrained(self._optimizer.masters)
        self._trained = {local: shards for local, shards in model.shard_map.items() if local.requires_grad}
        self._parameters = WeightGatherer(self._trained, model.shapes, self._groups.world)
        # Under a tied head, the last stage has its own copy of the embedding.
        repeated = () if self._groups.is_first_stage else [model.embedding]
        self._saved_masters = OwnBlocks(self._optimizer.masters, self._groups.world, repeated)
        self._saved_copies = OwnBlocks(self._trained, self._groups.world, repeated)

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

    def shards(self) -> Iterator[tuple[str, Shards]]:
        """This rank's part of `weights`, for the weight sync. They are views of the live parameters."""
        self._offload.require_awake()
        return self._parameters.shards(self._model.spec.dtype)

    def weights(self) -> NamedTensors:
        """The full trained tensors under their Hugging Face names, gathered one at a time."""
        self._offload.require_awake()
        return self._parameters.broadcast(Tensor.detach, self._model.spec.dtype, self._model.spec.device)

    def merged_weights(self) -> NamedTensors:
        """For an engine with no adapters: each adapted matrix with its adapter merged in, by Hugging Face name."""
        self._offload.require_awake()
        # A fused weight is merged once for all of its blocks.
        return self._merged.broadcast(
            lru_cache(1)(self._adapters.merged), self._model.spec.dtype, self._model.spec.device
        )

    def base(self) -> LogProbModel:
        """The model as it was before LoRA training, as a reference model that shares this trainer's weights."""
        return _BaseModel(self._adapters, self)

    def sleep(self) -> None:
        self._offload.discard(self._optimizer.gradient_buffers())
        super().sleep()

    def save(self, directory: Path) -> None:
        with self._groups.world.failing_together():
            self.snapshot().write(directory)

    def snapshot(self) -> RankSnapshot:
        optimizer, world, spec = self._optimizer, self._groups.world, self._model.spec
        adam: dict[str, Tensor] = {}
        for kind in ADAM_STATE if optimizer.adam_steps else ():
            adam |= self._saved_masters.of(partial(self._readable_state, kind), f"/{kind}")
        for name in self._model.shapes if optimizer.adam_steps and world.rank == 0 else ():
            adam[block_key(f"{name}/step", ())] = torch.tensor(float(optimizer.adam_steps))
        state = TrainerState(
            weights=self._saved_masters.of(self._offload.readable),
            optimizer=adam,
            updates=optimizer.updates,
            lora_alpha=spec.lora.adapter_alpha if spec.lora else None,
            computed_dtype=spec.dtype,
            in_blocks=True,
        )
        return RankSnapshot(state, world.rank, world.count, self._offload.is_host_copy())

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
            if optimizer.has_copies:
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

    def snapshot_copies(self, copy_of: Select) -> RankSnapshot:
        state = TrainerState(weights=self._saved_copies.of(copy_of), optimizer={}, updates=0, in_blocks=True)
        return RankSnapshot(state, self._groups.world.rank, self._groups.world.count)

    def load_copies(self, directory: Path, copy_of: Select) -> None:
        model, world = self._model, self._groups.world
        with world.failing_together():
            checkpoint = Checkpoint(directory, model.spec)
            checkpoint.verify(world.rank, world.count)
            checkpoint.check_shapes(model.spec, model.shapes)
            load_shards({copy_of(local): shards for local, shards in self._trained.items()}, checkpoint.read)

    @property
    def _adapters(self) -> Adapters:
        if self._model.adapters is None:
            raise ValueError("Without LoRA, training changes the base model's own weights.")
        return self._model.adapters

    @cached_property
    def _merged(self) -> WeightGatherer:
        model = self._model
        shapes = {name: shape for name, shape in model.base_shapes.items() if is_adapted(name, model.shapes)}
        return WeightGatherer(self._adapters.adapted, shapes, self._groups.world)

    def _tensors(self) -> list[Tensor]:
        return [*super()._tensors(), *self._optimizer.tensors()]

    def _readable_state(self, kind: str, master: Tensor) -> Tensor:
        return self._offload.readable(self._optimizer.state(master, kind))


@dataclass(frozen=True)
class _BaseModel:
    adapters: Adapters
    model: LogProbModel

    def log_probs(self, samples: Sequence[Sample], temperature: float) -> list[Floats]:
        # As any reference does, it routes freely and scores over the whole vocabulary.
        free = [replace(sample, routed_experts=None, sampling_mask=None) for sample in samples]
        with self.adapters.disabled():
            return self.model.log_probs(free, temperature)


def _read_state(checkpoint: Checkpoint, kind: str, name: str, index: Sequence[slice]) -> Tensor:
    return checkpoint.read(f"{name}/{kind}", index)
