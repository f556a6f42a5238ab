"""The FSDP2 trainer for several devices, with one process each."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from torch import Tensor, distributed

from relax_backends.config import TrainerConfig
from relax_backends.model.sharded_policy import ShardedPolicy
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer import plain
from relax_backends.trainer.checkpoint import TrainerState
from relax_backends.trainer.forward import scored_samples
from relax_backends.trainer.packing import Agree, input_keys, pack_for_ranks
from relax_backends.trainer.ranks import LossAccumulator, Ranks
from relax_backends.trainer.routing_replay import RoutingReplay
from relax_backends.trainer.scoring import Scores, Scoring
from relax_backends.trainer.trainer import TorchTrainer
from relax_core import Floats, Loss, Prompt, RunError, Sample, Share
from relax_dcs import Shards


class ShardedTrainer(TorchTrainer):
    """Implements `StreamingTrainer` with FSDP2, over torch.distributed's default group.

    Every rank makes the same calls. `step` takes the same samples on all, and each computes its own part of them.
    `weights` yields DTensor shards, and like `save`, `sleep` and `wake` it is not a collective. `merged_weights`
    yields full tensors, and every rank must read it to the end.
    """

    _policy: ShardedPolicy

    def __init__(self, spec: ModelSpec, config: TrainerConfig, total_updates: int = 1) -> None:
        if (group := distributed.group.WORLD) is None:
            raise RunError("A sharded trainer needs a process group. Call torch.distributed.init_process_group first.")
        self._ranks = Ranks(group, spec.device)
        self.share = Share(self._ranks.rank, self._ranks.count)
        super().__init__(ShardedPolicy(spec, group), config, total_updates)
        self._dummy = Sample.from_prompt(Prompt(tokens=[0]))
        self._dummy.append_sampled([0], [0.0], [0])

    def shards(self) -> Iterator[tuple[str, Shards]]:
        self._offload.require_awake()
        return ((name, Shards.of(weight, self._policy.spec.dtype)) for name, weight in self._policy.parameters.items())

    def _results(self, samples: Sequence[Sample], scoring: Scoring, replay: RoutingReplay | None) -> list[Floats]:
        try:
            return super()._results(samples, scoring, replay)
        finally:
            self._policy.finish()

    def micro_batches(
        self, samples: Sequence[Sample], scoring: Scoring, replay: RoutingReplay | None = None
    ) -> Iterator[tuple[list[Sample], Scores]]:
        """This rank's micro-batches. It runs a dummy one in any round in which only other ranks have work."""
        self._offload.require_awake()
        with self._ranks.failing_together():
            scored = scored_samples(self._policy.spec, samples)
        (batches,) = self._pack(scored, 1, replay, self._ranks.most)
        for batch in batches:
            scores = self._policy.run(
                partial(self._score, batch or [self._dummy], scoring.temperature, scoring.extra(batch), replay=replay)
            )
            yield batch, scores if batch else tuple(values[:0] for values in scores)

    def _pack(
        self, samples: Sequence[Sample], ranks: int, replay: RoutingReplay | None, agree: Agree = int
    ) -> list[list[list[Sample]]]:
        pack_trees = partial(pack_for_ranks, keys=replay.keys if replay else input_keys)
        pack = pack_trees if self._policy.is_fast else partial(plain.pack_for_ranks, self._policy.spec)
        return pack(samples, ranks, self._token_budget, self._max_samples, agree=agree)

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
