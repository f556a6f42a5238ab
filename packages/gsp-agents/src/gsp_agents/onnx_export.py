"""A policy as ONNX graphs, for a robot that has only onnxruntime."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gsp_agents.atomic import write_together
from gsp_agents.extras import require
from gsp_agents.hearing import Hearing
from gsp_agents.networks import require_finite
from gsp_agents.policy import Policy
from gsp_agents.sizes import ROBOT_STATE_SIZE
from gsp_agents.storage import PathLike

FORMAT_VERSION = 1
FILES = ("policy.onnx", "message.onnx", "policy.json")
_EXAMPLE_ROBOTS = 3  # The exporter would take a batch of 0 or 1 as fixed.


class _Graph(nn.Module):
    def __init__(self, policy: Policy, compute: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.policy, self._compute = policy, compute

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self._compute(self.policy, *inputs)


def export_policy(policy: Policy, folder: PathLike, task: Mapping[str, Any] | None = None) -> None:
    require("onnxscript", extra="onnx")
    require_finite(policy)
    policy, folder = deepcopy(policy).cpu(), Path(folder)
    config, spec, sizes = policy.config, policy.spec, policy.sizes
    shapes = {
        "observation": (spec.observation_size,),
        "heard": (sizes.heard,),
        "others": (sizes.others, ROBOT_STATE_SIZE),
        "state": (policy.state_size,),
    }
    needed = {name: shape for name, shape in shapes.items() if shape[0]}
    outputs = ["action", *(["prediction"] if config.gsp else []), *(["next_state"] if policy.state_size else [])]
    low, high = torch.tensor(spec.action_low), torch.tensor(spec.action_high)

    def act(policy: Policy, *given: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(needed, given, strict=True))
        decision = policy(*(named.get(name, given[0][:, :0]) for name in shapes))
        # ONNX, unlike torch, refuses to squeeze an axis that is longer than 1.
        prediction = decision.prediction.squeeze(1) if sizes.predicted == 1 else decision.prediction
        results = {
            "action": decision.action if spec.action_count else (high + low) / 2 + decision.action * (high - low) / 2,
            "prediction": prediction * config.gsp_min_max_action,
            "next_state": decision.state,
        }
        return tuple(results[name] for name in outputs)

    files = {"policy.onnx": _convert(_Graph(policy, act), needed, outputs)}
    described = {"format_version": FORMAT_VERSION, "inputs": needed, "outputs": outputs, "robots": spec.robots}
    actions = {"count": spec.action_count} if spec.action_count else {"low": spec.action_low, "high": spec.action_high}
    described |= {"actions": actions, "task": dict(task or {})}
    if config.gsp:
        speak = _Graph(policy, lambda policy, observation: (policy.message(observation),))
        files["message.onnx"] = _convert(speak, {"observation": shapes["observation"]}, ["message"])
        hearing = Hearing.of(config, spec.robots)
        described |= {"speakers": hearing.speakers.tolist(), "with_predictions": hearing.with_predictions}
        described["predicted"] = sizes.predicted

    files["policy.json"] = (json.dumps(described) + "\n").encode()
    write_together({folder / name: content for name, content in files.items()})
    if not config.gsp:  # An earlier policy's.
        (folder / "message.onnx").unlink(missing_ok=True)


def _convert(graph: _Graph, inputs: dict[str, tuple[int, ...]], outputs: list[str]) -> bytes:
    examples = tuple(torch.zeros(_EXAMPLE_ROBOTS, *shape) for shape in inputs.values())
    robots = torch.export.Dim("robots")
    with _quietly():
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
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    serialised: bytes = program.model_proto.SerializeToString()
    return serialised


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, such as the absence of torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
