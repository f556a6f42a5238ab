"""A policy as ONNX graphs, for a robot that has only onnxruntime."""

import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from gsp_agents.communication import Topology, neighbor_offsets
from gsp_agents.environment import Spec
from gsp_agents.extras import requires_extra
from gsp_agents.networks import require_finite
from gsp_agents.policy import Policy
from gsp_agents.sizes import ROBOT_STATE_SIZE
from gsp_agents.storage import PathLike
from gsp_buffers import write_atomically

FORMAT_VERSION = 2
_EXAMPLE_ROBOTS, _EXAMPLE_SENDERS = 3, 5  # The exporter would take a size of 0 or 1 as fixed.


class _Graph(nn.Module):
    def __init__(self, policy: Policy, compute: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.policy, self._compute = policy, compute

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self._compute(self.policy, *inputs)


def export_policy(policy: Policy, folder: PathLike, task: Mapping[str, Any] | None = None) -> None:
    require_finite(policy)
    policy, folder = deepcopy(policy).cpu(), Path(folder)
    config, spec, sizes = policy.config, policy.spec, policy.sizes
    check_export(folder, with_message=config.gsp, kinds=len(spec.kinds))
    earlier, files = exported_files(folder), {}
    metadata: dict[str, Any] = {"format_version": FORMAT_VERSION, "robots": spec.robots, "task": dict(task or {})}
    if not spec.kinds:
        files["policy.onnx"], described = _policy_graph(policy, None)
        metadata |= described
    for kind, name in enumerate(_policy_files(len(spec.kinds)) if spec.kinds else ()):
        files[name], described = _policy_graph(policy, kind)
        robots = [robot for robot, own in enumerate(spec.kind_of) if own == kind]
        metadata.setdefault("kinds", []).append({"file": name, "robots": robots, **described})
    if config.gsp:
        message = _Graph(policy, lambda policy, observation: (policy.message(observation),))
        files["message.onnx"] = _convert(message, {"observation": (spec.observation_size,)}, ["message"], {})
        topology = Topology.of(config, spec.robots)
        metadata |= {"speakers": topology.senders.tolist(), "with_predictions": topology.with_predictions}
        metadata["predicted"] = sizes.predicted
        if config.neighbors:  # From these, a team of another size can work out its own speakers.
            metadata["neighbor_offsets"] = neighbor_offsets(config).tolist()
    metadata["pooled"] = list(_pooled_inputs(policy))

    files["policy.json"] = (json.dumps(metadata) + "\n").encode()
    write_atomically({folder / name: content for name, content in files.items()})
    for name in earlier - files.keys():
        (folder / name).unlink(missing_ok=True)


def _policy_graph(policy: Policy, kind: int | None) -> tuple[bytes, dict[str, Any]]:
    """The graph for one kind of robot, and its inputs, outputs and actions."""
    config, team, sizes = policy.config, policy.spec, policy.sizes
    spec = team if kind is None else team.kinds[kind]
    shapes = {
        "observation": (spec.observation_size,),
        "heard": (sizes.senders * sizes.message,),
        "others": (sizes.others, ROBOT_STATE_SIZE),
        "state": (policy.state_size,),
    }
    needed = {name: shape for name, shape in shapes.items() if shape[0]}
    if spec.action_mask and spec.action_count:
        needed["action_mask"] = (spec.action_count,)
    outputs = ["action", *(["prediction"] if config.gsp else []), *(["next_state"] if policy.state_size else [])]
    in_task_units = _task_units(spec)

    def act(policy: Policy, *given: Tensor) -> tuple[Tensor, ...]:
        named, ones = dict(zip(needed, given, strict=True)), torch.ones_like(given[0][:, :1])
        mask, one_hot = named.get("action_mask"), None
        if kind is not None:
            named["observation"] = pad(given[0], (0, team.observation_size - spec.observation_size))
            one_hot = pad(ones, (kind, len(team.kinds) - kind - 1))
            if team.action_count and spec.action_count:
                own = ones.expand(-1, spec.action_count) if mask is None else mask
                mask = pad(own, (0, team.action_count - spec.action_count))
        inputs = (named.get(name, given[0][:, :0]) for name in shapes)
        decision = policy(*inputs, action_mask=None if mask is None else mask != 0, kind=one_hot)
        # ONNX, unlike torch, refuses to squeeze an axis that is longer than 1.
        prediction = decision.prediction.squeeze(1) if sizes.predicted == 1 else decision.prediction
        results = {
            "action": in_task_units(decision.action if spec.action_count else decision.action[:, : spec.action_size]),
            "prediction": prediction * config.gsp_min_max_action,
            "next_state": decision.state,
        }
        return tuple(results[name] for name in outputs)

    discrete = {"count": spec.action_count, "start": spec.action_start}
    bounded = {"low": spec.action_low, "high": spec.action_high, "integers": spec.integer_actions}
    actions = (discrete if spec.action_count else bounded) | ({"choices": spec.choices} if spec.choices else {})
    graph = _convert(_Graph(policy, act), needed, outputs, _pooled_inputs(policy))
    return graph, {"inputs": needed, "outputs": outputs, "actions": actions}


def _pooled_inputs(policy: Policy) -> dict[str, int]:
    """The inputs that take any number of senders, and each sender's entries along their second axis."""
    config, sizes = policy.config, policy.sizes
    heard = {"heard": sizes.message} if config.gsp and config.pools_messages else {}
    return heard | ({"others": 1} if config.pooling and sizes.others else {})


def exported_files(folder: Path) -> set[str]:
    """The files that an earlier export wrote there, according to its policy.json."""
    try:
        metadata = json.loads((folder / "policy.json").read_bytes())
    except (OSError, ValueError):
        return set()
    if not isinstance(metadata, dict) or not {"format_version", "robots"} <= metadata.keys():
        return set()
    kinds = len(metadata["kinds"]) if isinstance(metadata.get("kinds"), list) else 0
    if not (kinds or {"inputs", "outputs"} <= metadata.keys()):
        return set()
    return _files(kinds, with_message="speakers" in metadata)


def check_export(folder: Path, *, with_message: bool, kinds: int = 0) -> None:
    """Raises ModuleNotFoundError without the onnx extra, or FileExistsError to protect another program's file."""
    with requires_extra("onnx"):
        if not find_spec("onnxscript"):  # Importing it takes seconds, which a dry run should not wait for.
            raise ModuleNotFoundError(name="onnxscript")
    for name in sorted(_files(kinds, with_message=with_message) - exported_files(folder)):
        if os.path.lexists(folder / name):
            raise FileExistsError(f"{folder / name} is not part of an exported policy. Move it, or export elsewhere.")


def _policy_files(kinds: int) -> list[str]:
    return [f"policy-{kind}.onnx" for kind in range(kinds)] or ["policy.onnx"]


def _files(kinds: int, *, with_message: bool) -> set[str]:
    return {"policy.json", *_policy_files(kinds), *(["message.onnx"] if with_message else [])}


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


def _convert(graph: _Graph, inputs: dict[str, tuple[int, ...]], outputs: list[str], pooled: dict[str, int]) -> bytes:
    shapes = inputs | {name: (_EXAMPLE_SENDERS * width, *inputs[name][1:]) for name, width in pooled.items()}
    examples = tuple(torch.zeros(_EXAMPLE_ROBOTS, *shape) for shape in shapes.values())
    robots = torch.export.Dim("robots")
    senders = {name: torch.export.Dim(f"{name}_senders") for name in pooled}
    senders = {name: axis * pooled[name] if pooled[name] > 1 else axis for name, axis in senders.items()}
    axes = tuple({0: robots} | ({1: senders[name]} if name in pooled else {}) for name in inputs)
    with _exporter_silenced():
        program = torch.onnx.export(
            graph.eval(),
            (examples,),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(axes,),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    serialised: bytes = program.model_proto.SerializeToString()
    return serialised


@contextmanager
def _exporter_silenced() -> Iterator[None]:
    """The exporter warns of its own internals, such as the absence of torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
