"""The torch forward pass of a model that FSDP2 splits over several devices, with one process each."""

from collections.abc import Iterator, Sequence
from functools import partial

from relax_backends.config import TrainerConfig
from relax_backends.model.sharded_policy import ShardedPolicy
from relax_backends.trainer import plain
from relax_backends.trainer.forward import TorchForward, scored_samples
from relax_backends.trainer.packing import Agree, input_keys, pack_for_ranks
from relax_backends.trainer.ranks import Ranks
from relax_backends.trainer.routing_replay import RoutingReplay
from relax_backends.trainer.scoring import Scores, Scoring
from relax_core import Floats, Prompt, Sample


class ShardedForward(TorchForward):
    """Implements `LogProbModel`. Every rank makes each call, with its own samples or none, and gets their results.

    `sleep` and `wake` are not collectives.
    """

    _policy: ShardedPolicy

    def __init__(self, policy: ShardedPolicy, config: TrainerConfig) -> None:
        super().__init__(policy, config)
        self._ranks = Ranks(policy.group, policy.spec.device)
        self._dummy = Sample.from_prompt(Prompt(tokens=[0]))
        self._dummy.append_sampled([0], [0.0], [0])

    def sleep(self) -> None:
        self._offload.to_host(self._policy.tensors())

    def wake(self) -> None:
        self._offload.restore()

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
