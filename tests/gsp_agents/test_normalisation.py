import numpy as np
import torch

from gsp_agents import Actor, GymnasiumEnvironment, TrainingLoop
from gsp_agents.learners.normalisation import InputScale


def test_input_scale_is_the_z_score_over_all_batches_and_leaves_the_kind_alone():
    rng, scale = np.random.default_rng(0), InputScale(4, kinds=1)
    batches = [rng.normal([0, shift, -3, 7], [1, 2, 0.01, 0], (50, 4)).astype(np.float32) for shift in (0, 5, 20)]
    for batch in batches:
        scale.add(batch)
    rows = np.concatenate(batches)
    scaled = scale(torch.from_numpy(rows)).numpy()
    varying = rows[:, 1:3].astype(np.float64)
    np.testing.assert_allclose(scaled[:, 1:3], (varying - varying.mean(axis=0)) / varying.std(axis=0), atol=1e-3)
    assert (scaled[:, 0] == rows[:, 0]).all()
    assert not scaled[:, 3].any()
    assert scale(torch.tensor([[1.0, 0, 0, 8]]))[0, 3] == 10


def test_input_scale_is_part_of_the_saved_policy(tmp_path):
    settings = {"learning_scheme": "IPPO", "normalize_observations": True, "rollout_length": 8, "device": "cpu"}
    environment = GymnasiumEnvironment("Pendulum-v1", 2)
    actor, fresh = (Actor(settings, environment.spec) for _ in range(2))
    TrainingLoop(actor, environment).run(60)
    actor.save(tmp_path / "actor")
    fresh.restore_policy(tmp_path / "actor")
    environment.reset(1)
    step = environment.receive()
    assert actor.policy.head.input_scale.count == actor.updates > 1
    np.testing.assert_array_equal(fresh.team()(step), actor.team()(step))
