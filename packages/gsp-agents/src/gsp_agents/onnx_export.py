"""A policy as ONNX graphs, for a robot that has only onnxruntime."""

import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gsp_agents.communication import Topology
from gsp_agents.environment import Spec
from gsp_agents.extras import requires_extra
from gsp_agents.networks import require_finite
from gsp_agents.policy import Policy
from gsp_agents.sizes import ROBOT_STATE_SIZE
from gsp_agents.storage import PathLike
from gsp_buffers import write_atomically

FORMAT_VERSION = 2
FILES = ("policy.onnx", "message.onnx", "policy.json")
_EXAMPLE_ROBOTS = 3  # The exporter would take a batch of 0 or 1 as fixed.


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
    check_export(folder, with_message=config.gsp)
    earlier = exported_files(folder)
    shapes = {
        "observation": (spec.observation_size,),
        "heard": (sizes.heard,),
        "others": (sizes.others, ROBOT_STATE_SIZE),
        "state": (policy.state_size,),
    }
    needed = {name: shape for name, shape in shapes.items() if shape[0]}
    if spec.action_mask and spec.action_count:
        needed["action_mask"] = (spec.action_count,)
    outputs = ["action", *(["prediction"] if config.gsp else []), *(["next_state"] if policy.state_size else [])]
    in_task_units = _task_units(spec)

    def act(policy: Policy, *given: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(needed, given, strict=True))
        mask = named["action_mask"] != 0 if spec.action_mask else None
        decision = policy(*(named.get(name, given[0][:, :0]) for name in shapes), action_mask=mask)
        # ONNX, unlike torch, refuses to squeeze an axis that is longer than 1.
        prediction = decision.prediction.squeeze(1) if sizes.predicted == 1 else decision.prediction
        results = {
            "action": in_task_units(decision.action),
            "prediction": prediction * config.gsp_min_max_action,
            "next_state": decision.state,
        }
        return tuple(results[name] for name in outputs)

    files = {"policy.onnx": _convert(_Graph(policy, act), needed, outputs)}
    metadata = {"format_version": FORMAT_VERSION, "inputs": needed, "outputs": outputs, "robots": spec.robots}
    discrete = {"count": spec.action_count, "start": spec.action_start}
    bounded = {"low": spec.action_low, "high": spec.action_high, "integers": spec.integer_actions}
    metadata |= {"actions": discrete if spec.action_count else bounded, "task": dict(task or {})}
    if config.gsp:
        message = _Graph(policy, lambda policy, observation: (policy.message(observation),))
        files["message.onnx"] = _convert(message, {"observation": shapes["observation"]}, ["message"])
        topology = Topology.of(config, spec.robots)
        metadata |= {"speakers": topology.senders.tolist(), "with_predictions": topology.with_predictions}
        metadata["predicted"] = sizes.predicted

    files["policy.json"] = (json.dumps(metadata) + "\n").encode()
    write_atomically({folder / name: content for name, content in files.items()})
    for name in earlier - files.keys():
        (folder / name).unlink(missing_ok=True)


def exported_files(folder: Path) -> set[str]:
    """The files that an earlier export wrote there, according to its policy.json."""
    try:
        metadata = json.loads((folder / "policy.json").read_bytes())
    except (OSError, ValueError):
        return set()
    if not isinstance(metadata, dict) or not {"format_version", "inputs", "outputs", "robots"} <= metadata.keys():
        return set()
    return _files(with_message="speakers" in metadata)


def check_export(folder: Path, *, with_message: bool) -> None:
    """Raises ModuleNotFoundError without the onnx extra, or FileExistsError to protect another program's file."""
    with requires_extra("onnx"):
        if not find_spec("onnxscript"):  # Importing it takes seconds, which a dry run should not wait for.
            raise ModuleNotFoundError(name="onnxscript")
    for name in sorted(_files(with_message=with_message) - exported_files(folder)):
        if os.path.lexists(folder / name):
            raise FileExistsError(f"{folder / name} is not part of an exported policy. Move it, or export elsewhere.")


def _files(*, with_message: bool) -> set[str]:
    return set(FILES) if with_message else set(FILES) - {"message.onnx"}


def _task_units(spec: Spec) -> Callable[[Tensor], Tensor]:
    """`actions.in_task_units` in torch, with a discrete task's own numbering."""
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


def _convert(graph: _Graph, inputs: dict[str, tuple[int, ...]], outputs: list[str]) -> bytes:
    examples = tuple(torch.zeros(_EXAMPLE_ROBOTS, *shape) for shape in inputs.values())
    robots = torch.export.Dim("robots")
    with _exporter_silenced():
        program = torch.onnx.export(
            graph.eval(),
            (examples,),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(tuple({0: robots} for _ in examples),),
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
