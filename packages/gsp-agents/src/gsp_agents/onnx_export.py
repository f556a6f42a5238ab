"""A policy as ONNX graphs, for a robot that has only onnxruntime."""

import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gsp_agents.communication import neighbor_offsets, senders_of
from gsp_agents.extras import requires_extra
from gsp_agents.networks import require_finite
from gsp_agents.policy import Policy
from gsp_agents.robot import Robot, robots_of
from gsp_agents.storage import PathLike
from gsp_buffers import write_atomically

FORMAT_VERSION = 3
_EXAMPLE_ROBOTS, _EXAMPLE_SENDERS = 3, 5  # The exporter would take a size of 0 or 1 as fixed.
_MASK_FIELDS = ("degrees", "team_degrees", "team_radius")


class _Graph(nn.Module):
    def __init__(self, robot: Robot, compute: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.robot, self._compute = robot, compute

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self._compute(self.robot, *inputs)


def export_policy(policy: Policy, folder: PathLike, task: Mapping[str, Any] | None = None) -> None:
    require_finite(policy)
    config, spec, sizes, folder = policy.config, policy.spec, policy.sizes, Path(folder)
    check_export(folder, with_message=bool(sizes.message), kinds=len(spec.kinds))
    earlier, files, any_robot = exported_files(folder), {}, Robot(policy)
    metadata: dict[str, Any] = {"format_version": FORMAT_VERSION, "robots": spec.robots, "task": dict(task or {})}
    metadata["sensor_mask"] = (mask := any_robot.sensor_mask) and dict(zip(_MASK_FIELDS, mask, strict=True))
    for name, robot in zip(_policy_files(len(spec.kinds)), robots_of(policy), strict=True):
        files[name] = _convert(_Graph(robot, Robot.act), robot.inputs, robot.outputs, robot.pooled)
        if robot.kind is None:
            metadata |= _described(robot)
        else:
            robots = [number for number, own in enumerate(spec.kind_of) if own == robot.kind]
            metadata.setdefault("kinds", []).append({"file": name, "robots": robots, **_described(robot)})
    if sizes.message:
        message = _Graph(any_robot, lambda robot, observation: (robot.message(observation),))
        files["message.onnx"] = _convert(message, {"observation": (spec.observation_size,)}, ["message"], {})
        metadata |= {"speakers": senders_of(config, spec.robots).tolist(), "message_bits": config.message_bits}
        metadata |= {"with_predictions": config.shares_predictions, "predicted": sizes.predicted}
        if config.neighbors:  # From these, a team of another size can work out its own speakers.
            metadata["neighbor_offsets"] = neighbor_offsets(config).tolist()
    metadata["pooled"] = list(any_robot.pooled)

    files["policy.json"] = (json.dumps(metadata) + "\n").encode()
    write_atomically({folder / name: content for name, content in files.items()})
    for name in earlier - files.keys():
        (folder / name).unlink(missing_ok=True)


def _described(robot: Robot) -> dict[str, Any]:
    spec = robot.spec
    discrete = {"count": spec.action_count, "start": spec.action_start}
    bounded = {"low": spec.action_low, "high": spec.action_high, "integers": spec.integer_actions}
    actions = (discrete if spec.action_count else bounded) | ({"choices": spec.choices} if spec.choices else {})
    return {"inputs": robot.inputs, "outputs": robot.outputs, "actions": actions}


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
