"""Environments, custom episodes, and the AgentLoop around them."""

import asyncio
import threading

import pytest

from agent_runs import END, Harness
from relax_core import InputError, Status
from relax_core.errors import RewardError, ServiceLostError
from relax_core.plugins import import_module
from relax_core.roles import turn_batcher

ENVIRONMENTS = """
    import asyncio, threading

    closed, release, lock = [], threading.Event(), asyncio.Lock()

    class Game:
        def __init__(self, args, sample):
            self.thread, self.level, self.args = threading.current_thread(), sample.metadata["level"], args

        def reset(self):
            return {"level": self.level}, {}

        def format_observation(self, observation):
            return {"role": "user", "content": f"Level {observation['level']}."}

        def step(self, text):
            assert self.thread is threading.current_thread()
            if text == "hang":
                release.wait()
            if text == "raise":
                raise KeyError("no such move")
            if text == "nonsense":
                return "?"
            return {"level": 4}, float("nan") if text == "nan" else 0.25, text == "win", False, {"args": self.args}

        def close(self):
            closed.append(self)

    class Slow:
        def __init__(self, sample):
            self.number = sample.trajectory_id

        async def reset(self):
            await asyncio.sleep(0.02 * (4 - self.number))

        async def step(self, text):
            await self.reset()
            return "Go on.", text == "7", {}

    class Locking(Slow):
        async def reset(self):
            await lock.acquire()

        async def step(self, text):
            lock.release()
            return None, True, {"reward": 2}
"""
FUNCTIONS = """
    async def twice(args, sample, sampling_params, model, evaluation=False):
        first = await model.generate(sample, sampling_params | {"stop": "!"})
        if first == "Skip!":
            sample.loss_mask[:] = False
        await model.observe(sample, " Again: ")
        if first == "Edit!":
            sample.tokens[1] += 1
        await model.generate(sample, sampling_params | ({"temperature": 0.1} if first == "Cool!" else {}))
        sample.reward = 5 + evaluation
        return sample

    async def stubborn(args, sample, sampling_params, model):
        while True:
            try:
                await model.generate(sample)
            except Exception:
                await __import__("asyncio").sleep(0.01)

    async def no_model(args, sample, sampling_params):
        pass
"""


def test_environment_rewards_add_up_and_no_other_is_called(user_file):
    harness = Harness(agent_env=user_file(ENVIRONMENTS) + ":Game")
    result = harness.run(["move", "win"])

    [sample] = result.samples
    assert [turn["content"] for turn in sample.turns] == ["Hi.\n\nLevel 3.", "move", "Level 4.", "win"]
    assert (sample.reward, sample.status, sample.metadata["args"]) == (0.5, Status.COMPLETED, "the args")
    assert not result.scored
    assert len(import_module("mine.py").closed) == 1
    result.assert_trains_what_was_sampled()


def test_environment_that_fails_or_hangs_costs_one_sample(user_file):
    moves = ["hang", "raise", "nonsense", "nan", "win", "move"]
    harness = Harness(
        agent_env=user_file(ENVIRONMENTS) + ":Game", n_samples_per_prompt=6, agent_timeout=0.5, max_turns=3
    )
    result = harness.run(lambda who, _: moves[who])
    stuck = [thread for thread in threading.enumerate() if thread.name == "environment"]
    import_module("mine.py").release.set()

    assert [sample.reward for sample in result.samples] == [None, None, None, None, 0.25, 0.75]
    causes = ["--agent-timeout", "mine.py:", "step() returned '?'", "not a finite number"]
    for sample, cause in zip(result.samples, causes, strict=False):
        assert cause in sample.error
    assert result.samples[-1].status is Status.TRUNCATED
    assert result.metrics["rollout/reward_errors"] == 4
    assert stuck
    assert all(thread.daemon for thread in stuck)


def test_agent_loop_error_share_counts_trajectories(user_file):
    env = user_file(ENVIRONMENTS) + ":Game"
    harness = Harness("strips_thinking", agent_env=env, n_samples_per_prompt=2, max_reward_error_share=0.4)
    with pytest.raises(RewardError, match="1 of 2 episodes"):
        harness.run(lambda who, turn: "raise" if who else "<think></think>move")


def test_agent_loop_time_limit_leaves_out_waits_for_the_model(user_file):
    async def slowly(*_):
        await asyncio.sleep(0.5)
        return "7"

    [sample] = Harness(agent_env=user_file(ENVIRONMENTS) + ":Locking", agent_timeout=0.3).run(slowly).samples
    assert sample.reward == 2


def test_agent_loop_raises_a_lost_engine_even_if_the_agent_catches_it(user_file):
    def lost(*_):
        raise ServiceLostError("gone")

    with pytest.raises(ServiceLostError):
        Harness(custom_generate_function_path=user_file(FUNCTIONS) + ":stubborn").run(lost)


def test_agent_loop_fails_only_the_episode_whose_request_is_refused(user_file):
    def refusing(who, turn):
        if who == 0:
            raise InputError("The request has a token outside the vocabulary.")
        return "7"

    harness = Harness(agent_env=user_file(ENVIRONMENTS) + ":Slow", n_samples_per_prompt=2)
    refused, played = harness.run(refusing).samples
    assert (refused.reward, refused.error) == (None, "generation: The request has a token outside the vocabulary.")
    assert (played.reward is not None, played.error) == (True, None)


def test_agent_loop_in_lockstep_sends_the_same_batches_whatever_the_timing(user_file):
    env = user_file(ENVIRONMENTS) + ":Slow"
    harness = Harness(agent_env=env, n_samples_per_prompt=4, agent_concurrency=3, lockstep=True)
    result = harness.run(lambda who, turn: "7" if turn == (1, 0, 2, 1)[who] else "no")

    batches = [[name.rpartition("/")[2] for name in batch] for batch in result.engine.batches]
    assert batches == [["0#0", "1#0", "2#0"], ["0#1", "2#1", "3#0"], ["2#2", "3#1"]]
    requests = [request for request, _ in result.engine.calls]
    assert len({request.seed for request in requests}) == 8
    assert {request.session for request in requests} == {"train/42/0"}


def test_agent_loop_in_lockstep_lets_episodes_wait_for_each_other(user_file, monkeypatch):
    monkeypatch.setattr(turn_batcher, "PATIENCE_SECONDS", 0.05)
    result = Harness(agent_env=user_file(ENVIRONMENTS) + ":Locking", n_samples_per_prompt=3, lockstep=True).run(["a"])

    assert [sample.reward for sample in result.samples] == [2, 2, 2]


def test_custom_function_trains_what_it_sampled(user_file):
    harness = Harness(custom_generate_function_path=user_file(FUNCTIONS) + ":twice")
    result = harness.run(["hello! Not this.", "7"])

    [sample] = result.samples
    assert harness.tokenizer.decode(sample.tokens).endswith(f"assistant\nhello! Again: 7{END}")
    assert (sample.reward, sample.response) == (5, "7")
    result.assert_trains_what_was_sampled()
    assert harness.run(["a", "b"], evaluate=True).metrics["eval/heldout"] == 6


def test_custom_function_may_mask_tokens_but_not_misalign_them(user_file):
    harness = Harness(custom_generate_function_path=user_file(FUNCTIONS) + ":twice", n_samples_per_prompt=3)
    samples = harness.run(lambda who, turn: "7" if turn else ["Skip!", "Edit!", "Cool!"][who]).samples
    masked, edited, cooled = {sample.trajectory_id: sample for sample in samples}.values()

    assert harness.tokenizer.decode(masked.tokens[masked.loss_mask]) == f"7{END}"
    assert not masked.rollout_log_probs[~masked.loss_mask].any()
    assert edited.error.startswith("misaligned")
    assert "not temperature" in cooled.error
    assert [sample.trainable for sample in samples] == [True, False, False, False]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"custom_generate_function_path": "mine.py:no_model"}, r"\(args, sample, sampling_params, model\)"),
        ({"agent_env": "mine.py:twice"}, r"no method reset\(\)"),
        ({"agent_env": "mine.py:Game", "apply_chat_template": False}, "prompts, row 1: an agent needs messages"),
        ({"agent_command": "no-such-program"}, "no program 'no-such-program'"),
        ({"agent_command": "sh missing.sh"}, "no file 'missing.sh'"),
        ({"agent_command": "sh", "agent_cwd": "nowhere"}, "nowhere is not a folder"),
    ],
)
def test_agents_mistakes_in_the_set_up_are_refused(user_file, settings, cause):
    user_file(ENVIRONMENTS + FUNCTIONS)
    with pytest.raises(InputError, match=cause):
        Harness(**settings)


BLAMING = """
    from relax_rollout import SampleFaultError

    class Game:
        def __init__(self, sample):
            self.broken = sample.trajectory_id == 2

        def reset(self):
            if self.broken:
                raise SampleFaultError("too early", -1)

        def step(self, text):
            if text == "raise":
                raise SampleFaultError("illegal move", -1)
            return "Go on.", False, {"reward": 5 if text == "move" else {"sample_fault": "no move", "score": -2}}

    async def generate(args, sample, sampling_params, model):
        if sample.trajectory_id == 2:
            raise SampleFaultError("too early", -1)
        if await model.generate(sample) == "raise":
            raise SampleFaultError("illegal move", -1)
        sample.reward = {"sample_fault": "no move", "score": -2}
        return sample
"""


@pytest.mark.parametrize(("setting", "name"), [("agent_env", "Game"), ("custom_generate_function_path", "generate")])
def test_faults_are_scored_once_the_model_has_replied(user_file, setting, name):
    scripts = [["raise"], ["move", "other"]]
    harness = Harness(**{setting: f"{user_file(BLAMING)}:{name}"}, n_samples_per_prompt=3)
    result = harness.run(lambda trajectory, turn: scripts[trajectory][turn])
    assert [(sample.reward, sample.fault, sample.error) for sample in result.samples] == [
        *((-1, "illegal move", None), (-2, "no move", None), (None, None, "sample_fault: too early"))
    ]
    assert result.samples[0].loss_mask.any()
