"""The FSDP2 trainer for several devices, with one process each."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from relax_backends.config import TrainerConfig
from relax_backends.model.sharded_policy import ShardedPolicy
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.checkpoint import TrainerState
from relax_backends.trainer.forward import scored_samples
from relax_backends.trainer.ranks import LossAccumulator
from relax_backends.trainer.scoring import Scoring
from relax_backends.trainer.sharded_forward import ShardedForward
from relax_backends.trainer.trainer import TorchTrainer
from relax_core import Loss, Sample, Share
from relax_dcs import Shards


class ShardedTrainer(TorchTrainer, ShardedForward):
    """Implements `StreamingTrainer` with FSDP2, over torch.distributed's default group.

    Every rank makes the same calls. `step` takes the same samples on all, and each computes its own part of them.
    `weights` yields DTensor shards, and like `save`, `sleep` and `wake` it is not a collective. `merged_weights`
    yields full tensors, and every rank must read it to the end.
    """

    _policy: ShardedPolicy

    def __init__(self, spec: ModelSpec, config: TrainerConfig, total_updates: int = 1) -> None:
        super().__init__(ShardedPolicy(spec, trainable=True), config, total_updates)
        self.share = Share(self._ranks.rank, self._ranks.count)

    def shards(self) -> Iterator[tuple[str, Shards]]:
        self._offload.require_awake()
        return ((name, Shards.of(weight, self._policy.spec.dtype)) for name, weight in self._policy.parameters.items())

    def _share_of(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        by_rank = self._pack(scored_samples(self._policy.spec, samples), self._ranks.count, self._replay(samples))
        return [sample for batch in by_rank[self._ranks.rank] for sample in batch]

    def _backward_share(self, samples: Sequence[Sample], loss: Loss) -> dict[str, Tensor]:
        accumulator, replay = LossAccumulator(loss, self._ranks, self._device), self._replay(samples)
        try:
            for batch, scores in self.micro_batches(samples, Scoring.for_loss(loss), replay):
                accumulator.add(batch, scores).backward()
        finally:
            self._policy.finish()
        return accumulator.totals(replay.counts() if replay else {})

    def _global_norm(self, local: Tensor) -> Tensor:
        return self._ranks.all_reduce(local.square()).sqrt()

    def _read(self, directory: Path) -> TrainerState:
        # If one rank cannot read the checkpoint, no rank may load it.
        with self._ranks.failing_together():
            return super()._read(directory)
