import json
from pathlib import Path

import numpy as np
import pytest
from onnxruntime import InferenceSession

from gsp_agents import Actor, GymnasiumEnvironment, TrainingLoop
from gsp_buffers import ReplayBuffer

MASKED = Path(__file__).parent / "formats/2/masked"


def test_formats_an_actor_with_action_masks_goes_on_as_it_did():
    expected = json.loads((MASKED / "expected.json").read_text())
    assert ReplayBuffer.load(MASKED / "replay.npz").sample(3).next_action_mask.tolist() == expected["next_action_mask"]
    environment = GymnasiumEnvironment("Taxi-v4", 2, hidden_observations=range(4, 500))
    loop = TrainingLoop(Actor.load(MASKED / "actor.safetensors", device="cpu"), environment)
    loop.restore(MASKED / "loop.safetensors")
    loop.actor.restore(MASKED / "actor.safetensors")
    loop.run(24)
    assert loop.take_metrics() == pytest.approx(expected["metrics_at_24"], rel=1e-4)

    given = {"observation": np.zeros((6, 4), np.float32), "action_mask": np.eye(6, dtype=np.float32)}
    assert InferenceSession(MASKED / "onnx-policy/policy.onnx").run(None, given)[0].tolist() == list(range(6))
