"""What a centralised critic or mixer knows beyond the robots' own inputs. No policy sees it."""

import numpy as np

from gsp_agents.environment import Array, Spec, Step, StepError

# The payload's position and velocity, in the arena's half-width and the top speed, and one over the robots that work.
_PAYLOAD_UNITS = np.array([10, 10, 0.1, 0.1], np.float32)


def joint_state_size(spec: Spec) -> int:
    return spec.state_size + spec.transport * (len(_PAYLOAD_UNITS) + 1)


def joint_state(step: Step, spec: Spec) -> Array:
    """[worlds, joint_state_size]"""
    shape = (len(step.world_ids), spec.state_size)
    state = np.zeros((shape[0], 0), np.float32) if step.state is None else step.state
    if state.shape != shape:
        raise StepError(f"the step's state has the shape {state.shape}, not {shape}")
    if spec.transport:
        assert step.payload is not None
        assert step.payload_velocity is not None
        payload = np.hstack([step.payload[:, :2], step.payload_velocity]) / _PAYLOAD_UNITS
        state = np.column_stack([state, payload, 1 / np.maximum(step.alive.sum(axis=1), 1)])
    state = np.where(step.interrupted[:, None], 0, state).astype(np.float32)
    if not np.isfinite(state).all():
        raise StepError("the simulator's state is NaN or infinite")
    return state
