"""What an export computes on one robot: from raw readings to its message, and to its action in the task's units."""

from collections.abc import Callable
from copy import deepcopy
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from gsp_agents.environment import Spec
from gsp_agents.networks import ByKind
from gsp_agents.policy import Policy
from gsp_agents.sensor_mask import masked_readings
from gsp_agents.sizes import ROBOT_STATE_SIZE


class Robot(nn.Module):
    """A copy of the policy for one kind of robot. The ONNX and C exports both trace it. Tensors are [robots, ...]."""

    def __init__(self, policy: Policy, kind: int | None = None) -> None:
        super().__init__()
        if policy.config.gsp and policy.config.gsp_placebo:
            raise ValueError("a policy that gets noise under gsp_placebo is a control, and cannot be exported.")
        self.policy, self.kind = deepcopy(policy).cpu().eval(), kind
        team, sizes = policy.spec, policy.sizes
        self.spec = spec = team if kind is None else team.kinds[kind]
        self.sensor_mask = team.sensor_mask if team.transport else None
        shapes = {
            "observation": (spec.observation_size,),
            "heard": (sizes.senders * sizes.message,),
            "others": (sizes.others, ROBOT_STATE_SIZE),
            "state": (policy.state_size,),
            "action_mask": (spec.mask_size,),
        }
        self.inputs = {name: shape for name, shape in shapes.items() if shape[0]}
        """The arguments of `act`, and their shapes for one robot."""
        results = {"action": 1, "prediction": sizes.predicted, "next_state": policy.state_size}
        self.outputs = [name for name, size in results.items() if size]
        self._in_task_units = _task_units(spec)
        if kind is not None:
            _keep_networks_of(kind, self.policy)

    @property
    def pooled(self) -> dict[str, int]:
        """The inputs that take any number of senders, and each sender's entries along their second axis."""
        config, sizes = self.policy.config, self.policy.sizes
        heard = {"heard": sizes.message} if sizes.message and config.pools_messages else {}
        return heard | ({"others": 1} if config.pooling and sizes.others else {})

    def message(self, observation: Tensor) -> Tensor:
        """[robots] if it is one number, and otherwise [robots, k]."""
        message = self.policy.message(self._sensed(observation))
        return message[:, 0] if message.shape[1] == 1 else message

    def outgoing(self, observation: Tensor, prediction: Tensor) -> Tensor:
        """All that the robot sends. `prediction` is the last that `act` gave."""
        return self.policy.outgoing(self._sensed(observation), prediction)

    def act(self, *given: Tensor) -> tuple[Tensor, ...]:
        """From `inputs` to `outputs`."""
        policy, team, spec = self.policy, self.policy.spec, self.spec
        named, ones = dict(zip(self.inputs, given, strict=True)), torch.ones_like(given[0][:, :1])
        mask, one_hot = named.get("action_mask"), None
        if self.kind is not None:
            one_hot = pad(ones, (self.kind, len(team.kinds) - self.kind - 1))
            if team.action_count and spec.action_count:
                own = ones.expand(-1, spec.action_count) if mask is None else mask
                mask = pad(own, (0, team.action_count - spec.action_count))
        more = (named.get(name, given[0][:, :0]) for name in ("heard", "others", "state"))
        decision = policy(self._sensed(given[0]), *more, action_mask=None if mask is None else mask != 0, kind=one_hot)
        # ONNX, unlike torch, refuses to squeeze an axis that is longer than 1.
        prediction = decision.prediction.squeeze(1) if policy.sizes.predicted == 1 else decision.prediction
        action = decision.action if spec.action_count else decision.action[:, : spec.action_size]
        results = {
            "action": self._in_task_units(action),
            "prediction": policy.reported(prediction),
            "next_state": decision.state,
        }
        return tuple(results[name] for name in self.outputs)

    def _sensed(self, observation: Tensor) -> Tensor:
        """The observation that a simulator would give the trainer."""
        if self.sensor_mask:
            observation = masked_readings(observation, *self.sensor_mask)
        padding = self.policy.spec.observation_size - self.spec.observation_size
        return pad(observation, (0, padding)) if padding else observation


def robots_of(policy: Policy) -> list[Robot]:
    """One for each kind, or one for all."""
    return [Robot(policy, kind) for kind in range(len(policy.spec.kinds))] or [Robot(policy)]


def _keep_networks_of(kind: int, module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, ByKind):
            setattr(module, name, child[kind])
        else:
            _keep_networks_of(kind, child)


def _task_units(spec: Spec) -> Callable[[Tensor], Tensor]:
    """`actions.in_task_units` in torch, with a discrete task's own numbering."""
    if spec.action_count and spec.choices:
        combinations = torch.tensor(list(product(*(range(first, first + count) for first, count in spec.choices))))
        return lambda action: combinations[action]
    if spec.action_count:
        return lambda action: action + spec.action_start
    low, high = (torch.tensor(bound, dtype=torch.float64) for bound in (spec.action_low, spec.action_high))
    if spec.integer_actions:
        return lambda action: (low + ((action.double() + 1) / 2 * (high - low + 1)).floor()).clamp(low, high).long()
    middle, half_range, lowest, highest = (each.float() for each in ((high + low) / 2, (high - low) / 2, low, high))
    # The float32 nearest to a bound may lie beyond it.
    lowest = torch.where(lowest < low, lowest.nextafter(middle), lowest)
    highest = torch.where(highest > high, highest.nextafter(middle), highest)
    return lambda action: (middle + action * half_range).clamp(lowest, highest)
