"""Runs micro-batches through Megatron's pipeline schedule, and computes log-probs with a frozen model."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from relax_backends.config import TrainerConfig
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.library import get_forward_backward_func, parallel_state
from relax_backends.megatron.micro_batch import MicroBatch
from relax_backends.megatron.model import ModelShard
from relax_backends.megatron.routing_replay import routes_for
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.forward import scored_samples
from relax_backends.trainer.offload import Offload
from relax_backends.trainer.packing import Agree, pack_for_ranks
from relax_backends.trainer.ranks import all_reduce_log_probs
from relax_backends.trainer.routing_replay import RoutingReplay
from relax_backends.trainer.scoring import Scoring, aligned, aligned_with_top
from relax_core import Floats, Sample, Share, TopLogProbs

Finish = Callable[[Tensor, MicroBatch], Tensor]
"""From the last stage's hidden states to the scalar to differentiate."""


class MegatronForward:
    """Implements `LogProbModel` with frozen weights, over torch.distributed's default group.

    Every rank makes the same calls, with the samples of its `share`, and gets their results.
    Several models may live in the same processes, under the same parallel sizes.
    """

    _trains = False

    def __init__(self, spec: ModelSpec, config: TrainerConfig, megatron: MegatronConfig) -> None:
        self._model = ModelShard(spec, config, megatron, trains=self._trains)
        self._groups = groups = self._model.groups
        self.share = Share(groups.data.rank(), groups.data.size(), reports=not groups.is_replica)
        self._token_budget = config.token_budget(spec.device.type) * self._groups.context.size()
        self._max_samples = config.micro_batch_size
        self._offload = Offload()

    def log_probs(self, samples: Sequence[Sample], temperature: float) -> list[Floats]:
        return self._log_probs(samples, temperature, self._replay(samples))

    def top_log_probs(
        self, samples: Sequence[Sample], temperature: float, k: int
    ) -> tuple[list[Floats], list[TopLogProbs]]:
        return aligned_with_top(samples, self._results(samples, Scoring(temperature, top_k=k), self._replay(samples)))

    def _replay(self, samples: Sequence[Sample]) -> RoutingReplay | None:
        """A frozen model routes freely."""
        return RoutingReplay.if_recorded(self._model.spec, samples, self._groups.model) if self._trains else None

    def _log_probs(self, samples: Sequence[Sample], temperature: float, replay: RoutingReplay | None) -> list[Floats]:
        scoring = Scoring.for_log_probs(temperature, is_policy=self._trains)
        return aligned(samples, self._results(samples, scoring, replay))

    def _results(self, samples: Sequence[Sample], scoring: Scoring, replay: RoutingReplay | None) -> list[Floats]:
        distinct = list(dict.fromkeys(samples))
        scored: list[tuple[list[Sample], Tensor]] = []

        def finish(hidden: Tensor, batch: MicroBatch) -> Tensor:
            scores = self._model.score(hidden, batch, scoring)
            if batch.samples and not self._groups.is_replica:
                scored.append((batch.samples, scoring.result(batch.samples, scores)))
            return scores[0]

        run_pipeline(self._model, self._micro_batches(distinct), finish, replay)
        return all_reduce_log_probs(self._groups.model, samples, scoring.by_sample(distinct, scored))

    def sleep(self) -> None:
        # Free the workspace of sequence parallelism, which Megatron allocates again on demand.
        parallel_state.get_global_memory_buffer().buffer.clear()
        self._offload.to_host(self._tensors())

    def wake(self) -> None:
        self._offload.restore()

    def _tensors(self) -> list[Tensor]:
        """What `sleep` moves to the host."""
        return list(self._model.shard_map)

    def _micro_batches(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """This data-parallel rank's micro-batches, with an empty one in any round in which only others have work."""
        self._offload.require_awake()
        with self._groups.world.failing_together():
            scored = scored_samples(self._model.spec, samples)
        return self._pack(scored, 1, self._groups.world.most)[0]

    def _pack(self, samples: Sequence[Sample], ranks: int, agree: Agree = int) -> list[list[list[Sample]]]:
        limits = self._token_budget, self._max_samples
        return pack_for_ranks(samples, ranks, *limits, flat_length=self._model.packer.length, agree=agree)


def run_pipeline(
    model: ModelShard, batches: Sequence[list[Sample]], finish: Finish, replay: RoutingReplay | None, ddp: Any = None
) -> None:
    """Run the forward passes. Given the model's `ddp` wrapper, also run backward and reduce the gradients."""
    if not batches:
        return
    trains = ddp is not None

    def loss_func(batch: MicroBatch, hidden: Tensor) -> tuple[Tensor, int, None]:
        # The schedule does not scale a loss that is returned with a token count.
        return finish(hidden, batch), 0, None

    def forward(packed: Iterator[MicroBatch], _module: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        batch = next(packed)
        routes = replay and routes_for(replay, batch, model.module.decoder.layers)
        hidden = model.forward(batch)
        if replay and routes:
            replay.collect(routes)
        return hidden, partial(loss_func, batch)

    # This switches only recomputation. The encoders, which may have dropout, stay in eval mode.
    model.module.decoder.train(trains)
    with torch.set_grad_enabled(trains):
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=map(model.packer.pack, batches),
            model=ddp if trains else model.module,
            num_microbatches=len(batches),
            # Unused, as the stages tell each other their shapes.
            seq_length=1,
            micro_batch_size=1,
            forward_only=not trains,
        )
    # Otherwise the module would keep the last micro-batch's activations.
    model.module.set_input_tensor(None)
