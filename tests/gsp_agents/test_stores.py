"""What reaches each learner from scripted episodes.

A script has a word for each step of a world, and a letter for each robot: `o` works, `x` is absent or has failed, `r`
retires and `t` times out. After it, `.` terminates the episode, `,` truncates it, and `!` interrupts it.
A robot observes [world, time, robot], and its reward on arriving there is 10 * time + robot.
"""

import numpy as np
import pytest

from gsp_agents import Actor, Spec, Step
from gsp_agents.environment import StepError
from gsp_agents.parts import NO_PARTS

SETTINGS = {"hidden_sizes": [8], "gamma": 0.5, "warmup": 0, "batch_size": 2, "mem_size": 200, "compile": False}
LSTM = {"use_lstm": True, "recurrent_embedding_size": 4, "recurrent_hidden_size": 4, "recurrent_num_layers": 1}


def mask_at(time, robot):
    return [action != (time + robot) % 3 for action in range(3)]


class Play:
    def __init__(self, scheme, *scripts, masks=False, parts=NO_PARTS, **settings):
        self.scripts, self.times, self.actions = [script.split() for script in scripts], [0] * len(scripts), {}
        self.masks, self.agents_leave = masks, any(letter in "".join(scripts) for letter in "rt")
        spec = Spec(worlds=len(scripts), robots=2, observation_size=3, action_count=3, action_mask=masks, state_size=2)
        common = {"learning_scheme": scheme, "continuous_actions": False, "device": "cpu", "rollout_length": 50}
        self.actor = Actor(SETTINGS | common | settings, spec, parts)

    @property
    def store(self):
        return self.actor._experience.store

    def step(self, worlds):
        words, times = [self.scripts[w][self.times[w]] for w in worlds], [self.times[w] for w in worlds]
        letters, ends = np.array([list(word[:2]) for word in words]), np.array([word[2:] for word in words])
        observation = np.float32([[[w, t, robot] for robot in (0, 1)] for w, t in zip(worlds, times, strict=True)])
        state = observation[:, 0, :2].copy()
        observation[(letters == "x") | (ends == "!")[:, None]] = state[ends == "!"] = np.nan
        leaving = {"retired": letters == "r", "timed_out": letters == "t"} if self.agents_leave else {}
        return Step(
            world_ids=np.array(worlds),
            observation=observation,
            reward=10 * observation[..., 1] + observation[..., 2],
            alive=letters != "x",
            terminated=ends == ".",
            truncated=ends == ",",
            interrupted=ends == "!",
            action_mask=np.array([[mask_at(t, robot) for robot in (0, 1)] for t in times]) if self.masks else None,
            state=state,
            **leaving,
        )

    def run(self, *turns):
        """Each turn lists the worlds that are ready. By default, they all go to the ends of their scripts."""
        lengths = list(map(len, self.scripts))
        for worlds in turns or [[w for w, n in enumerate(lengths) if t < n] for t in range(max(lengths))]:
            for world, action in zip(worlds, self.actor.act(self.step(worlds)), strict=True):
                self.actions[world, self.times[world]] = action.tolist()
                self.times[world] += 1
        return self

    def samples(self):
        """(batch, row) pairs, enough to include every transition."""
        return [(batch, row) for batch in (self.store.batch() for _ in range(120)) for row in range(len(batch.reward))]

    def team_transitions(self):
        """(world, time) to (present, reward, discount, next time, next present)."""
        found = {}
        for batch, row in self.samples():
            (world, time), (next_world, next_time) = batch.state[row], batch.next_state[row]
            present, next_present = batch.present[row], batch.next_present[row]
            for inputs, here, t in (
                (batch.observation, present, time),
                (batch.next_observation, next_present, next_time),
            ):
                assert inputs[row].tolist() == [[world, t, robot] if here[robot] else [0, 0, 0] for robot in (0, 1)]
            assert next_world == world
            assert batch.action[row].tolist() == (present * self.actions[world, time]).tolist()
            if self.masks:
                assert batch.next_action_mask[row].tolist() == [mask_at(next_time, robot) for robot in (0, 1)]
            found[world, time] = word(present), batch.reward[row], batch.discount[row], next_time, word(next_present)
        return found


def word(flags):
    return "".join("o" if flag else "x" for flag in flags)


def words(flags):
    return " ".join(map(word, flags))


# Each case is a script, which robots' steps count, and which of those are terminal.
CASES = {
    "termination": ("oo oo oo. oo oo", "oo oo xx oo", "xx oo xx xx"),
    "time-out": ("oo oo oo, oo oo", "oo oo xx oo", "xx xx xx xx"),
    "interruption": ("oo oo oo! oo oo", "oo xx xx oo", "xx xx xx xx"),
    "failure": ("oo oo ox ox. oo oo", "oo ox ox xx oo", "xx xx ox xx xx"),
    "retirement": ("oo or ox rx. oo oo", "oo ox ox xx oo", "xo xx ox xx xx"),
    "own time-out": ("oo to xo xo", "oo xo xo", "xx xx xx"),
    "joining": ("ox oo or oo oo", "ox oo ox oo", "xx xo xx xx"),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("scheme", ["IPPO", "MAPPO"])
def test_rollouts_hold_the_steps_that_were_completed(scheme, case):
    script, valid, terminal = CASES[case]
    play = Play(scheme, script, masks=True, reward_scale=0.5).run()
    rollout = play.store.buffer.drain()
    assert words(rollout.valid[:, 0]) == valid
    assert words((rollout.valid & rollout.terminated)[:, 0]) == terminal
    assert words(rollout.present[:, 0]) == words([[c != "x" and "!" not in w for c in w[:2]] for w in script.split()])
    for t, _, robot in np.argwhere(rollout.valid):
        assert rollout.observation[t : t + 2, 0, robot].tolist() == [[0, t, robot], [0, t + 1, robot]]
        assert rollout.reward[t, 0, robot] == 0.5 * (10 * (t + 1) + robot)
        assert rollout.action[t, 0, robot] == play.actions[0, t][robot]
        assert rollout.action_mask[t, 0, robot].tolist() == mask_at(t, robot)
        assert rollout.state[t, 0].tolist() == ([0, t] if scheme == "MAPPO" else [])
    assert all(each.isfinite() for each in play.actor._learner.update(rollout, 1).metrics.values())


@pytest.mark.parametrize("scheme", ["IPPO", "MAPPO"])
def test_rollouts_replay_with_the_probabilities_that_acting_had(scheme):
    """Before any weight moves, the update's LSTM must remember and forget just as the robots' did."""
    scripts = [script for script, _, _ in CASES.values()]
    play = Play(scheme, *scripts, masks=True, lr=1e-30, sequence_length=4, batch_size=16, **LSTM)
    for name, weight in play.actor._learner.head.named_parameters():
        weight.data *= 300 if "layers.1" in name else 3
    rollout = play.run().store.buffer.drain()
    assert float(play.actor._learner.update(rollout, 1).metrics["approx_kl"]) < 1e-6
    rollout.memory[:] = 1
    assert float(play.actor._learner.update(rollout, 2).metrics["approx_kl"]) > 1e-4


def test_rollouts_give_each_step_once_when_worlds_keep_different_paces():
    play, seen, rng = Play("IPPO", *["oo " * 40] * 3, rollout_length=2), [], np.random.default_rng(0)
    for _ in range(40):
        play.run(rng.permutation(np.flatnonzero(rng.random(3) < [1, 0.5, 0.1])).tolist())
        if (rollout := play.store.batch()) is not None:
            now, later = rollout.observation[:-1][rollout.valid], rollout.observation[1:][rollout.valid]
            np.testing.assert_array_equal(later - now, [[0, 1, 0]] * len(now))
            assert len(now) >= 2 * 3 * 2
            seen += now.tolist()
    rest = play.store.buffer.drain()
    seen += rest.observation[:-1][rest.valid].tolist()
    assert sorted(seen) == [[w, t, robot] for w in range(3) for t in range(play.times[w] - 1) for robot in (0, 1)]


@pytest.mark.parametrize("case", CASES)
def test_sac_replay_holds_each_steps_own_mask_and_the_next(case):
    script, valid, terminal = (each.split() for each in CASES[case])
    play, found = Play("SAC", " ".join(script), masks=True, batch_size=4).run(), {}
    for batch, row in play.samples():
        _, t, robot = map(int, batch.observation[row])
        assert batch.next_observation[row].tolist() == [0, t + 1, robot]
        assert (batch.action[row], batch.reward[row]) == (play.actions[0, t][robot], 10 * (t + 1) + robot)
        assert batch.action_mask[row].tolist() == mask_at(t, robot)
        assert batch.next_action_mask[row].tolist() == mask_at(t + 1, robot)
        found[t, robot] = batch.discount[row]
    steps = [(t, robot) for t, each in enumerate(valid) for robot in (0, 1) if each[robot] == "o"]
    assert found == {(t, robot): 0 if terminal[t][robot] == "o" else 0.5 for t, robot in steps}


def test_sac_replay_masks_span_n_steps_and_uneven_paces():
    play = Play("SAC", "oo " * 5, "oo " * 3, masks=True, n_step=2).run([0], [1, 0], [0], [0, 1], [1], [0])
    for batch, row in play.samples():
        _, t, robot = batch.observation[row]
        assert batch.action_mask[row].tolist() == mask_at(t, robot)
        assert batch.next_action_mask[row].tolist() == mask_at(t + 2, robot)
    assert len(play.store.buffer) == 2 * (3 + 1)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("oo oo. oo oo", {0: ("oo", 10.5, 0, 1, "xx"), 2: ("oo", 30.5, 0.5, 3, "oo")}),
        ("oo oo, oo oo", {0: ("oo", 10.5, 0.5, 1, "oo"), 2: ("oo", 30.5, 0.5, 3, "oo")}),
        ("oo oo! oo oo", {2: ("oo", 30.5, 0.5, 3, "oo")}),
        # After a failure, the reward is the mean over the robots that work.
        ("oo oo xo xx,", {0: ("oo", 10.5, 0.5, 1, "oo"), 1: ("xo", 21, 0.5, 2, "xo")}),
        # Agents that leave or join change the sum, which is always divided by the whole team.
        ("oo or rx.", {0: ("oo", 10.5, 0.5, 1, "ox"), 1: ("ox", 10, 0, 2, "xx")}),
        ("oo ot ox", {0: ("oo", 10.5, 0.5, 1, "oo"), 1: ("ox", 10, 0.5, 2, "ox")}),
        ("ox ro xo", {0: ("ox", 5, 0.5, 1, "xo"), 1: ("xo", 10.5, 0.5, 2, "xo")}),
        ("oo rt,", {0: ("oo", 10.5, 0.5, 1, "xo")}),
    ],
)
def test_team_replay_holds_whole_teams_steps(script, expected):
    assert Play("QMIX", script, masks=True).run().team_transitions() == {(0, t): row for t, row in expected.items()}


def test_team_replay_returns_stop_at_each_end_whatever_the_pace():
    scripts = "oo oo oo oo.", "oo oo, oo oo oo", "oo oo oo! oo oo oo"
    play = Play("QMIX", *scripts, masks=True, n_step=2).run(
        [2], [2, 0], [1], [0, 1, 2], [1, 2], [0], [2, 1, 0], [1, 2]
    )
    assert play.team_transitions() == {
        (0, 0): ("oo", 10.5 + 20.5 / 2, 0.25, 2, "oo"),
        (0, 1): ("oo", 20.5 + 30.5 / 2, 0, 3, "xx"),
        (0, 2): ("oo", 30.5, 0, 3, "xx"),
        (1, 0): ("oo", 10.5, 0.5, 1, "oo"),
        (1, 2): ("oo", 30.5 + 40.5 / 2, 0.25, 4, "oo"),
        (2, 0): ("oo", 10.5, 0.5, 1, "oo"),
        (2, 3): ("oo", 40.5 + 50.5 / 2, 0.25, 5, "oo"),
    }


def test_team_replay_samples_by_the_teams_errors():
    play = Play("QMIX", "oo oo oo oo", priority_exponent=1, importance_exponent=1, lr=1e-30, batch_size=6).run()
    for _ in range(10):
        play.actor.learn()
    batches = [play.store.batch() for _ in range(400)]
    errors = {}
    for batch in batches[:20]:
        found = play.actor._learner.update(batch, 1).errors.abs().numpy()
        np.testing.assert_allclose(batch.weight, found.min() / found, rtol=1e-4)
        errors |= dict(zip(batch.state[:, 1], found, strict=True))
    shares = np.bincount(np.concatenate([batch.state[:, 1] for batch in batches]).astype(int)) / 1200
    np.testing.assert_allclose(shares, [errors[t] / sum(errors.values()) for t in range(3)], atol=0.04)


@pytest.mark.parametrize(("scheme", "settings"), [("SAC", {}), ("QMIX", {"n_step": 2}), ("MAPPO", LSTM)])
def test_stores_resume_in_the_middle_of_an_episode(scheme, settings, tmp_path):
    scripts, settings = ["oo oo oo or ox, oo oo"] * 2, settings | {"rollout_length": 2, "sequence_length": 5}
    unbroken, resumed = (Play(scheme, *scripts, masks=True, **settings) for _ in range(2))
    unbroken.run([0, 1], [1]).actor.save(tmp_path / "half")
    resumed.actor.restore(tmp_path / "half")
    resumed.times = list(unbroken.times)
    for name, play in (("unbroken", unbroken), ("resumed", resumed)):
        for _ in range(5):
            play.run([0, 1]).actor.learn()
        play.actor.save(tmp_path / name)
    assert resumed.actor.updates >= 2
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "unbroken").read_bytes()


@pytest.mark.parametrize("scheme", ["QMIX", "MAPPO"])
@pytest.mark.parametrize(("state", "message"), [(None, "shape"), ([[1.0]], "shape"), ([[1.0, np.nan]], "NaN")])
def test_stores_refuse_a_wrong_joint_state(scheme, state, message):
    play = Play(scheme, "oo")
    with pytest.raises(StepError, match=message):
        play.actor.act(Step(**vars(play.step([0])) | {"state": state and np.array(state)}))
