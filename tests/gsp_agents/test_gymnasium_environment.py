import gymnasium
import numpy as np
import pytest

from gsp_agents import Actor, GymnasiumEnvironment, TrainingLoop, evaluate


class Boasting(gymnasium.Env):
    """Episodes of two steps, which mention success only on the given steps, counted over all episodes."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, on):
        self.on, self.steps = on, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, 0.0, self.steps % 2 == 0, False, {"is_success": True} if self.steps in self.on else {}


def play(environment, steps, seed):
    rng, spec, rows = np.random.default_rng(seed), environment.spec, []
    for _ in range(steps):
        shape = (spec.worlds, 1)
        actions = rng.integers(spec.action_count, size=shape) if spec.action_count else rng.random((*shape, 1), "f")
        environment.send(np.arange(spec.worlds), actions)
        rows.append(vars(environment.receive()))
    return rows


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "LunarLander-v3", "FrozenLake-v1"])
def test_gymnasium_restore_goes_on_exactly(name):
    original, copy = GymnasiumEnvironment(name, 3), GymnasiumEnvironment(name, 3)
    original.reset(5)
    original.receive()
    play(original, 230, seed=0)
    copy.restore(original.state())
    np.testing.assert_equal(play(copy, 200, seed=1), play(original, 200, seed=1))


def test_gymnasium_time_out_keeps_the_final_observation_then_resets():
    environment = GymnasiumEnvironment("Pendulum-v1", arguments={"max_episode_steps": 3})
    plain = gymnasium.make("Pendulum-v1")
    environment.receive()
    plain.reset(seed=environment._episode_seed(0))
    for _ in range(3):
        environment.send(np.array([0]), np.float32([[[1.5]]]))
        step, expected = environment.receive(), plain.step(np.float32([1.5]))[0]
    np.testing.assert_array_equal(step.observation[0, 0], expected)
    assert (step.truncated[0], step.terminated[0]) == (True, False)
    (first,) = play(environment, 1, seed=0)
    assert (first["reward"][0, 0], first["truncated"][0]) == (0, False)


def test_gymnasium_held_out_starts_are_apart_and_hidden_entries_gone():
    whole, partial = (
        GymnasiumEnvironment("Pendulum-v1", 4),
        GymnasiumEnvironment("Pendulum-v1", 2, hidden_observations=[2]),
    )
    trained_on = whole.receive().observation
    for environment in (whole, partial):
        environment.reset(0, held_out=True)
    held_out = whole.receive().observation
    assert not np.isin(held_out, trained_on).any()
    np.testing.assert_array_equal(partial.receive().observation, held_out[:2, :, :2])


def test_gymnasium_task_without_a_time_limit_gets_one():
    result = evaluate(lambda step: np.zeros((1, 1), int), GymnasiumEnvironment("CliffWalking-v1"))
    assert result.steps.tolist() == [10_000]


def test_gymnasium_episode_that_ends_without_a_word_of_success_has_failed(small, monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Boasting-v0", gymnasium.envs.registration.EnvSpec("Boasting-v0", Boasting)
    )
    midway, first = (GymnasiumEnvironment("Boasting-v0", arguments={"on": [step]}) for step in (1, 2))
    assert evaluate(lambda step: np.zeros((1, 1), int), midway).successes.tolist() == [False]
    loop = TrainingLoop(Actor(small, first.spec), first)
    loop.run(12)
    assert loop.take_metrics().items() >= {"train/episodes": 4, "train/success_rate": 0.25}.items()


def test_gymnasium_loaded_actor_links_no_step_to_a_new_loops_first_observation(small, tmp_path):
    environment = GymnasiumEnvironment("CartPole-v1", 2)
    actor = Actor(small, environment.spec)
    TrainingLoop(actor, environment).run(6)
    actor.save(tmp_path / "actor")
    actor = Actor.load(tmp_path / "actor")
    TrainingLoop(actor, environment).run(12)
    buffer = actor._experience.buffer
    assert buffer.take(np.arange(len(buffer))).reward.tolist() == [1] * 8


def test_gymnasium_schedules_follow_episodes_through_a_save(small, gym, tmp_path):
    environment, shares = gym(Boasting, on=[]), []
    settings = {"eps_min": 0.2, "eps_decay_episodes": 8, "lr_decay_episodes": 10, "warmup": 0, "batch_size": 2}
    del small["eps_dec"]
    actor = Actor(small | settings, environment.spec)
    TrainingLoop(actor, environment).run(12)
    actor.save(tmp_path / "actor")
    actor = Actor.load(tmp_path / "actor")
    update = actor._learner.update
    actor._learner.update = lambda batch, number, lr_share: shares.append(lr_share) or update(batch, number, lr_share)
    actor.learn()
    assert (actor.episodes, actor.epsilon, *shares) == pytest.approx((4, 0.6, 0.6))
