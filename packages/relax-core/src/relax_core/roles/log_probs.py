"""The two roles that add a model's log-probs to samples: Reference and ActorFwd."""

from collections.abc import Callable

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.objective import has_gradient
from relax_core.algorithms.registry import get_algorithm
from relax_core.device import on_device
from relax_core.metrics import Metrics
from relax_core.sample import Group, Sample
from relax_core.seams.bus import SampleBus, SampleField, read_step
from relax_core.seams.trainer import LogProbModel


class _LogProbRole:
    def __init__(self, *, model: LogProbModel, bus: SampleBus, temperature: float) -> None:
        self._model = model
        self._bus = bus
        self._temperature = temperature

    async def _add(self, field: SampleField, step: int, groups: list[Group], wanted: Callable[[Sample], bool]) -> None:
        samples = [sample for group in groups for sample in group.samples if wanted(sample)]
        found = dict(zip(samples, await on_device(self._model.log_probs, samples, self._temperature), strict=True))
        for group in groups:
            # No gradient depends on the others' values, so the engine's stand in.
            values = [found.get(sample, sample.rollout_log_probs) for sample in group.samples]
            await self._bus.write(step, group.id, field, values)


class Reference(_LogProbRole):
    """Log-probs under frozen weights, for KL terms."""

    async def process(self, step: int) -> Metrics:
        groups = await read_step(self._bus, step, "reference")
        await self._add("ref_log_probs", step, groups, lambda sample: sample.trainable)
        return {}


class ActorFwd(_LogProbRole):
    """The policy's log-probs before a step's first update, for the ratios of its later ones."""

    def __init__(self, config: AlgorithmConfig, *, model: LogProbModel, bus: SampleBus, temperature: float) -> None:
        super().__init__(model=model, bus=bus, temperature=temperature)
        self._config = config
        self._algorithm = get_algorithm(config.advantage_estimator, config.plugins)

    async def process(self, step: int) -> Metrics:
        groups = await read_step(self._bus, step, "actor_fwd", ["advantages"])
        await self._add("log_probs", step, groups, lambda sample: has_gradient(sample, self._algorithm, self._config))
        return {}
