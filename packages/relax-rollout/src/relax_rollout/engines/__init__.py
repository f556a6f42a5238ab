"""Several engines as one: the role that serves each, the router over them and the manager that keeps them up."""

from relax_rollout.engines.api import scaling_api
from relax_rollout.engines.manager import RolloutManager
from relax_rollout.engines.membership import Membership
from relax_rollout.engines.router import Router
from relax_rollout.engines.scaling import ScaleRequest, ScaleState, ScalingConflictError
from relax_rollout.engines.served import ServedEngine
from relax_rollout.engines.slot import Supervisor

__all__ = [
    "Membership",
    "RolloutManager",
    "Router",
    "ScaleRequest",
    "ScaleState",
    "ScalingConflictError",
    "ServedEngine",
    "Supervisor",
    "scaling_api",
]
