"""Log-probs from a model that Megatron shards."""

from collections.abc import Sequence

from torch import Tensor

from relax_backends.config import TrainerConfig
from relax_backends.hardware import has_kernels
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.library import parallel_state
from relax_backends.megatron.micro_batch import MicroBatch
from relax_backends.megatron.model import ModelShard
from relax_backends.megatron.pipeline import run_pipeline
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.forward import align_log_probs, check_media, scored_samples
from relax_backends.trainer.offload import Offload
from relax_backends.trainer.packing import deal
from relax_backends.trainer.shares import join_log_probs
from relax_core import Floats, RunError, Sample


class MegatronForward:
    """Implements `LogProbModel` with frozen weights, over torch.distributed's default group.

    Every rank makes the same calls with the same samples, computes its share, and gets the whole result.
    Several models may live in the same processes, under the same parallel sizes.
    """

    _trains = False

    def __init__(self, spec: ModelSpec, config: TrainerConfig, megatron: MegatronConfig) -> None:
        self._model = ModelShard(spec, config, megatron, trains=self._trains)
        self._grid = self._model.grid
        self._token_budget = config.token_budget(spec.device.type) * self._grid.context.size()
        self._max_samples = config.micro_batch_size
        self._offload = Offload(pinned=config.pinned_offload and has_kernels(spec.device))

    def log_probs(self, samples: Sequence[Sample], temperature: float) -> list[Floats]:
        distinct = list(dict.fromkeys(samples))
        scored: list[tuple[list[Sample], Tensor]] = []

        def finish(hidden: Tensor, batch: MicroBatch) -> Tensor:
            log_probs, _ = self._model.score(hidden, batch, temperature)
            if batch.samples and not self._grid.is_replica:
                scored.append((batch.samples, log_probs))
            return log_probs

        run_pipeline(self._model, self._micro_batches(distinct), finish)
        mine = dict(zip(distinct, align_log_probs(distinct, scored), strict=True))
        return join_log_probs(self._grid.world, samples, mine)

    def sleep(self) -> None:
        # Sequence parallelism's workspace, which grows back on demand.
        parallel_state.get_global_memory_buffer().buffer.clear()
        self._offload.park(self._tensors())

    def wake(self) -> None:
        self._offload.restore()

    def _tensors(self) -> list[Tensor]:
        """What `sleep` moves to the host."""
        return list(self._model.holdings)

    def _micro_batches(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """Those of this rank's replica of the model. An empty one stands in where only other replicas have work."""
        self._require_awake()
        check_media(self._model.spec, samples)
        data, length = self._grid.data, self._model.packer.length
        shares = deal(scored_samples(samples), data.size(), self._token_budget, self._max_samples, flat_length=length)
        return shares[data.rank()]

    def _require_awake(self) -> None:
        if self._offload.active:
            raise RunError("The model is asleep, and can only save. Call wake() first.")
