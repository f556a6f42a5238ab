import asyncio
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relax_core import InputError, Prompt, Sample
from relax_rollout import RewardConfig, Rewards


def grade(rm_type, cases, **settings):
    """The scored sample for each (response, label)."""

    async def generate(response, label):
        sample = Sample.from_prompt(Prompt(tokens=[1], label=label))
        sample.response = response
        return sample

    async def run():
        rewards = Rewards(RewardConfig(rm_type=rm_type, reward_workers=1, **settings))
        try:
            return await rewards.score([generate(*case) for case in cases])
        finally:
            await rewards.close()

    return asyncio.run(run())


INLINE_CASES = {
    "gsm8k": [
        ("so she has 18.", "3 * 6 = 18\n#### 18", 1),
        ("18 less 1 is 17", "#### 18", 0),
        ("It costs $1,234,567.", "1234567", 1),
        (r"\boxed{1{,}000}", "#### 1,000", 1),
        ("$18.00", 18, 1),
        ("18.5", 18, 0),
        ("2", 2.0, 1),
        ("0.00001", 1e-5, 1),
        ("about .5", "0.5", 1),
        ("the answer is...5", 5, 1),
        ("none left: 0", 0, 1),
        ("It falls to -5.", -5, 1),
        ("It falls to -5.", 5, 0),
        ("a loss: -$5", "-5", 1),
        ("x=\N{MINUS SIGN}5", "-5", 1),
        ("12-5", -5, 0),
        ("12-5", 5, 1),
        ("(12)-5", 5, 1),
        ("1,2,3", 3, 1),
        ("40%", "40%", 1),
        ("9007199254740993", 9007199254740992, 0),
        ("9" * 5000, 1, 0),
        ("no idea", 0, 0),
        ("about 2.5e-3.", "0.0025", 1),
        ("flat 2e4b", 4, 1),
    ],
    "math": [
        (r"\boxed{1} or rather \boxed{\frac{a}{b}}", r"\frac{a}{b}", 1),
        (r"\boxed{7}", r"Thus $\boxed{7}$.", 1),
        (r"\boxed{7}", "3 + 4 = 7\n#### 7", 1),
        (r"\boxed{\left\{ x \right.}", r"$\left\{ x \right.$", 1),
        (r"$\boxed 7$", 7, 1),
        (r"\boxed{7} no, \boxed{8}", 7, 0),
        (r"\boxed{7} no, \boxed{8", 7, 0),
        (r"\boxed{}", 7, 0),
        ("7", 7, 0),
    ],
    "deepscaler": [(r"hm</think>\boxed{7}", 7, 1), (r"\boxed{7}", 7, 0), (r"\boxed{7}</think>done", 7, 0)],
    "dapo": [
        ("Answer: 6\n**Answer:** $7$.", 7, 1),
        (r"Answer: \boxed{7}", 7, 1),
        (r"so \boxed{7}", 7, 1),
        ("Answer: 8", 7, -1),
        ("Answer: 7\n" + "x" * 300, 7, -1),
    ],
    "multiple_choice": [
        ("<answer> B </answer>", "B", 1),
        ("<answer>A</answer><answer>B</answer>", "<answer>B</answer>", 1),
        ("<answer>2</answer>", 2.0, 1),
        ("<answer>A</answer>", "B", 0),
        ("<answer>B", "B", 0),
        ("no tags", "B", 0),
        ("B", "B", 0),
    ],
    "f1": [
        ("The Eiffel Tower!", "eiffel tower", 1),
        ("red red fox", "red hen", 0.4),
        ("the", "fox", 0),
        ("Bond\u2019s cafe\u0301", "bond's café", 1),
    ],
    "boxed_f1": [(r"I think \boxed{Paris} is it", "Paris", 1), ("Paris", "Paris", 0)],
    "boxed_gsm8k": [(r"\boxed{\$18} in 3 days", 18, 1), ("18", 18, 0)],
    "boxed_math": [(r"\boxed{7}", 7, 1)],
    "boxed_multiple_choice": [(r"\boxed{B}", "B", 1), (r"\boxed{A}", "B", 0)],
}


@pytest.mark.parametrize("rm_type", INLINE_CASES)
def test_rules_grade_without_a_process(rm_type, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    cases = INLINE_CASES[rm_type]
    samples = grade(rm_type, [case[:2] for case in cases])
    assert [(sample.response, sample.label, sample.reward) for sample in samples] == cases


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>"),
        ("[THINK]", "[/THINK]"),
    ],
)
def test_rules_leave_out_each_familys_thinking(opening, closing):
    cases = [(f"{opening}Rome? No.{closing}Paris", "Paris"), (f"{opening}Paris", "Paris")]
    assert [sample.reward for sample in grade("f1", cases)] == [1, 0]
    cases = [(rf"{opening}Hm.{closing}\boxed{{7}}", 7), (rf"{opening}\boxed{{7}}{closing}Done.", 7)]
    assert [sample.reward for sample in grade("deepscaler", cases)] == [1, 0]


def test_rules_math_compares_by_value_in_a_worker():
    cases = [
        (r"\boxed{\dfrac{1}{2}}", 0.5, 1),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
        (r"\boxed{\sqrt{8}}", r"2\sqrt2", 1),
        (r"\boxed{1,000}", 1000, 1),
        (r"\boxed{x = 3}", 3, 1),
        (r"\boxed{90^\circ}", 90, 1),
        (r"\boxed{\frac{1}{3}}", 0.5, 0),
        (r"\boxed{2\pi}", 2, 0),
        (r"\boxed{(2, 1)}", "(1,2)", 0),
        (r"\boxed{+*)(}", 2, 0),
    ]
    samples = grade("math", [case[:2] for case in cases])
    assert [(sample.response, sample.label, sample.reward) for sample in samples] == cases


def test_rules_math_cuts_off_more_hangs_than_there_are_workers():
    tower = (r"\boxed{5^{5^{5^{5^5}}}}", "1")
    needs_a_worker = (r"\boxed{\sqrt{8}}", r"2\sqrt2")
    *hung, right = grade("math", [tower, tower, needs_a_worker], reward_timeout=0.5)
    assert [(sample.reward, sample.error.partition(":")[0]) for sample in hung] == [(None, "timeout")] * 2
    assert (right.reward, right.error) == (1, None)


def test_rules_math_switches_off_the_silent_time_outs(monkeypatch):
    from relax_rollout.rewards import symbolic

    alarms = []
    monkeypatch.setattr("signal.alarm", alarms.append)
    assert symbolic.equal("x y = 1", "y = 1/x")
    assert alarms == []


def test_rules_dapo_accuracy_key():
    samples = grade("dapo", [("Answer: 7", 7), ("Answer: 8", 7)], reward_key="acc")
    assert [sample.reward for sample in samples] == [1, 0]


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "${:,}.00", "**{}**", "({:,})"]))
def test_rules_gsm8k_reads_any_way_of_writing_an_integer(number, form):
    response = f"After 3 days it is {form.format(number)}."
    assert [sample.reward for sample in grade("gsm8k", [(response, number), (response, number + 1)])] == [1, 0]


@pytest.mark.parametrize(
    ("rm_type", "label"),
    [
        ("math", None),
        ("math", " "),
        ("math", r"\frac{1}{2"),
        ("math", float("nan")),
        ("math", []),
        ("math", ["1", None]),
        ("f1", {"text": "Oslo"}),
        ("gsm8k", "eighteen"),
        ("gsm8k", "1/2"),
        ("gsm8k", "3 or 4"),
        ("gsm8k", "3 + 4 = 7\n####"),
        ("multiple_choice", "<answer></answer>"),
        ("f1", "The."),
    ],
)
def test_rules_refuse_a_label_that_cannot_match(rm_type, label):
    prompts = [
        Prompt(tokens=[1], label=value, source="train.jsonl", metadata={"row": row})
        for row, value in enumerate([0, label], start=1)
    ]
    with pytest.raises(InputError, match=rf"train\.jsonl, row 2: .*{rm_type}.*label"):
        Rewards(RewardConfig(rm_type=rm_type)).check(prompts)
    (sample,) = grade(rm_type, [("", label)])
    assert sample.reward is None
    assert sample.error.startswith("InputError: ")
