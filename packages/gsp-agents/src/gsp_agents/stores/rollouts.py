"""The steps since an on-policy learner's last update."""

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Array, Spec, Step
from gsp_agents.joint_state import joint_state, joint_state_size
from gsp_agents.stores.store import Choices, Outcome, Store, where_present
from gsp_buffers import Rollout, RolloutBuffer


class Rollouts(Store):
    buffer: RolloutBuffer

    def __init__(self, config: ActorConfig, spec: Spec, inputs: int, memory_size: int, seed: int) -> None:
        super().__init__(config, spec, inputs, memory_size, seed)
        self._state_size = config.scheme.is_centralised * joint_state_size(spec)
        self.buffer = RolloutBuffer(
            config.rollout_length,
            inputs,
            spec.action_size,
            streams=spec.worlds,
            agents=spec.robots,
            mask_size=spec.mask_size or None,
            memory_size=memory_size or None,
            state_size=self._state_size or None,
        )

    def add(self, step: Step, outcome: Outcome, choices: Choices, last: dict[str, Array]) -> None:
        assert choices.log_prob is not None
        assert choices.memory is not None
        present = step.working
        self.buffer.add(
            *(where_present(array, present) for array in (choices.inputs, choices.action, choices.log_prob)),
            reward=where_present(outcome.reward, outcome.completed),
            completed=outcome.completed,
            terminated=outcome.terminated,
            present=present,
            streams=step.world_ids,
            # A row that allows nothing would have no distribution, though it is never learned from.
            action_mask=None if choices.allowed is None else choices.allowed | ~step.acting[..., None],
            memory=where_present(choices.memory, present) if choices.memory.shape[-1] else None,
            state=joint_state(step, self._spec) if self._state_size else None,
        )

    def batch(self) -> Rollout | None:
        return self.buffer.drain() if self.buffer.full else None
