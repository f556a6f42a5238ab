from pathlib import Path

import numpy as np
import pytest

from relax_app.diagnosis import diagnose
from runkit import SavedRun

HEALTHY = {
    "rollout/reward": (0.1, 0.7),
    "rollout/groups_without_variance": (0.95, 0.5),
    "rollout/truncated": (0.9, 0.1),
    "rollout/reward_errors": (0, 0),
    "train/entropy": (2.0, 0.6),
    "train/logprob_gap": (1e-6, 1e-4),
}


def warnings(changes, steps=40, **settings):
    curves = {name: np.linspace(*ends, steps).tolist() for name, ends in (HEALTHY | changes).items()}
    rows = [{"step": step + 1} | {name: curve[step] for name, curve in curves.items()} for step in range(steps)]
    return diagnose(SavedRun(Path(), settings, {}, [{"step": 0, "train/entropy": None}, *rows]))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"rollout/groups_without_variance": (1, 1), "rollout/reward": (0, 0)}, "all equal in 100%"),
        ({"rollout/truncated": (0.8, 0.8)}, "mostly truncated: 80%"),
        ({"train/entropy": (2.0, 0.01)}, "Entropy has collapsed"),
        ({"train/logprob_gap": (0.005, 0.06)}, "gap has grown"),
        ({"train/logprob_gap": (0.3, 0.3)}, "gap is large, at 0.3"),
        ({"rollout/reward_errors": (2, 2)}, "80 reward(s) failed"),
    ],
)
def test_diagnosis_names_the_one_thing_that_is_wrong(changes, said):
    (warning,) = warnings(changes)
    assert said in warning


def test_diagnosis_is_silent_on_healthy_runs():
    assert warnings({}) == warnings({}, steps=0) == warnings({"train/logprob_gap": (0.03, 0.04)}) == []


@pytest.mark.parametrize("settings", [{"opd_only_reward": True}, {"advantage_estimator": "ppo"}])
def test_diagnosis_allows_equal_rewards_where_groups_are_not_compared(settings):
    assert warnings({"rollout/groups_without_variance": (1, 1)}, **settings) == []
