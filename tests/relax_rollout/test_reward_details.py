"""What a reward leaves on a sample beside its number, and what happens when a built-in grader is broken."""

import asyncio
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from relax_core import Group, InputError, Prompt, Sample
from relax_core.metrics import describe
from relax_rollout import RewardConfig, Rewards
from relax_rollout.rewards import symbolic
from relax_rollout.rewards.algebra import checked_algebra


def score(responses, function=None, args=None, label="7", prompt="", **settings):
    async def generate(number, response):
        sample = Sample.from_prompt(Prompt(tokens=[1], label=label, text=prompt), trajectory_id=number)
        sample.response = response
        return sample

    async def run():
        rewards = Rewards(RewardConfig(reward_workers=1, **settings), args=args, function=function)
        try:
            return await rewards.score([generate(*entry) for entry in enumerate(responses)])
        finally:
            await rewards.close()

    return asyncio.run(run())


def test_details_of_a_dict_reward_come_back_from_a_worker_and_become_metrics():
    def reward(sample):
        ran = np.bool_(sample.response == "ok")
        return {"score": 1, "ran": ran, "note": sample.response, "time": {"cpu": np.float32(0.5)}, "gap": float("nan")}

    samples = score(["ok", "no"], reward)
    assert json.loads(json.dumps(samples[0].reward_extras)) == {
        "ran": True,
        "note": "ok",
        "time/cpu": 0.5,
        "gap": None,
    }
    metrics = describe([Group(0, samples)])
    assert {name: value for name, value in metrics.items() if "reward/" in name or name == "no_answer"} == {
        "reward/ran": 0.5,
        "reward/time/cpu": 0.5,
    }


def test_details_of_a_part_are_named_after_it(tmp_path):
    (tmp_path / "own.py").write_text("async def reward(sample):\n    return {'score': 2, 'right': 5}\n")
    parts = [{"name": "own", "custom_rm_path": f"{tmp_path}/own.py:reward"}, {"name": "right", "rm_type": "gsm8k"}]
    (sample,) = score(["It is 7."], reward_parts=parts)
    assert (sample.rewards, sample.reward_extras, sample.answer) == ({"own": 2, "right": 1}, {"own/right": 5}, "7")


def test_details_include_what_a_trl_function_logs():
    async def reward(completions, log_metric, log_extra):
        log_metric("calls", 3)
        log_extra("shouted", [text.upper() for text in completions])
        return [0.0] * len(completions)

    assert [s.reward_extras for s in score("ab", reward)] == [{"calls": 3, "shouted": text} for text in "AB"]


def test_details_count_responses_with_no_answer_but_not_wrong_ones():
    samples = score([r"\boxed{7}", r"\boxed{8}", "7", r"\boxed{7"], rm_type="boxed_gsm8k")
    assert [sample.answer for sample in samples] == ["7", "8", None, None]
    assert describe([Group(0, samples)])["no_answer"] == 0.5


def test_details_graders_read_the_prompt_and_leave_out_a_stop_string():
    args = SimpleNamespace(rollout_stop=["\nQuestion 2", "</answer>"])
    assert score(["7\nQuestion 2:"], args=args, rm_type="gsm8k")[0].reward == 1
    assert score(["7</answer>"], args=args, prompt="Pick. <answer>", rm_type="multiple_choice")[0].reward == 1


def broken(*_, **__):
    raise AttributeError("no such rule")


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda patch: patch.setattr(symbolic, "latex2sympy", broken), "no such rule"),
        (lambda patch: patch.setattr(symbolic, "verify", lambda *_, **__: False), "marks x y = 2 wrong"),
        (lambda patch: patch.setitem(sys.modules, symbolic.__name__, None), "ModuleNotFoundError"),
    ],
)
def test_details_a_broken_math_grader_is_refused_at_the_start(monkeypatch, damage, said):
    checked_algebra.cache_clear()
    symbolic._parse.cache_clear()
    damage(monkeypatch)
    Rewards(RewardConfig(rm_type="gsm8k")).check([Prompt(tokens=[1], label="7")])
    with pytest.raises(InputError, match=f"self-test: .*{said}"):
        Rewards(RewardConfig()).check([Prompt(tokens=[1], label="7", metadata={"rm_type": "dapo"})])


def test_details_a_parser_that_fails_on_the_label_is_an_error_and_on_the_response_is_not():
    nonsense = r"\min x y"  # The grammar accepts it, and the conversion to SymPy then raises AttributeError.
    (on_label,) = score([r"\boxed{z}"], label=nonsense, rm_type="math")
    assert on_label.reward is None
    assert "failed on the label" in on_label.error
    assert symbolic.equal(nonsense, "z") is False


def test_details_a_bug_in_the_comparison_is_an_error(monkeypatch):
    monkeypatch.setattr(symbolic, "verify", broken)
    with pytest.raises(AttributeError):
        symbolic.equal("x y = 3", "y = 3/x")
    monkeypatch.setattr("relax_rollout.rewards.equivalence.read_number", broken)
    (sample,) = score([r"\boxed{8}"], rm_type="math")
    assert (sample.reward, sample.error.partition(":")[0]) == (None, "AttributeError")
