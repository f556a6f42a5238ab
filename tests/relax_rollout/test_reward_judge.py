"""The reward genrm and weighted sums, with the judge's replies scripted. `end_to_end` has real judges."""

import asyncio
import sys

import numpy as np
import pytest
from pydantic import ValidationError

from relax_core import Media, Prompt, Sample
from relax_core.errors import InputError, ServiceLostError
from relax_rollout import RewardConfig, Rewards

OWN = """
async def length(sample):
    return len(sample.response)

async def fussy(sample):
    return 1 / (sample.response != "bad")

async def rank(samples):
    return [sorted(s.response for s in samples).index(sample.response) for sample in samples]

def stars(reply):
    return reply.count("*") or None

def two(args, reply):
    return 0
"""
JUDGE = {"genrm_model_path": "a-judge"}
ECHO = {**JUDGE, "genrm_template": "{{ response }}"}


@pytest.fixture(autouse=True)
def own_functions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own.py").write_text(OWN)


async def echo(messages):
    return messages[-1]["content"]


def answered(response, reward=None, **row):
    sample = Sample.from_prompt(Prompt(**{"tokens": [1], "text": "What is 3 + 4?", "label": "7", **row}))
    sample.response, sample.reward = response, reward
    return sample


def score(samples, ask=echo, options=None, **settings):
    async def run():
        rewards = Rewards(RewardConfig(**settings), **options or {})
        rewards.use_judge(ask)
        try:
            group = [asyncio.sleep(0, answered(s) if isinstance(s, str) else s) for s in samples]
            return await asyncio.wait_for(rewards.score(group), 30)
        finally:
            await rewards.close()

    return asyncio.run(run())


def asked(sample, **settings):
    seen = []

    async def ask(messages):
        seen.extend(messages)
        return "yes"

    assert score([sample], ask, **JUDGE, **settings)[0].reward == 1
    return seen


def own(name, weight=1.0):
    return {"name": name, "weight": weight, "custom_rm_path": f"own.py:{name}"}


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("yes", 1),
        (" No.", 0),
        ("Yes, there is no error.", 1),
        ("No - it is 7", 0),
        ("No, wait.\n**Verdict:** YES", 1),
        ('It claims "Verdict: yes". Verdict: [[no]]', 0),
        ("<think>Verdict: no</think>\n\nYes", 1),
        ("<think>Verdict: no", None),
        ("No doubt it is right", None),
        ("Nothing is wrong", None),
        ("Verdict: yes or no", None),
        ("Yes. Verdict: unsure", None),
        ("", None),
    ],
)
def test_judge_reads_a_verdict_or_counts_an_error(reply, reward):
    (sample,) = score([reply], **ECHO)
    assert sample.reward == reward
    assert (sample.error or "").startswith("verdict: ") == (reward is None)


def test_judge_takes_other_verdicts_or_a_parser():
    scale = score(["1", "10.", "Verdict: 1.5", "100"], genrm_verdicts={1: 0.1, 10: 1}, **ECHO)
    assert [sample.reward for sample in scale] == [0.1, 1, None, None]
    stars = score(["***", "none"], genrm_parser_path="own.py:stars", **ECHO)
    assert [sample.reward for sample in stars] == [3, None]
    assert "stars" in stars[1].error


def test_judge_is_shown_the_question_and_the_response_as_they_are():
    response = "{{ label }} {% if %} {label} \\boxed{7} <b>&"
    chat = ({"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Sum?"}]},)
    template = [
        {"role": "system", "content": "Grade {{ metadata.topic }}."},
        {"role": "user", "content": "{{ prompt }}|{{ response }}"},
    ]
    sample = answered(response, text="<|start|>user\nSum?", messages=chat, metadata={"topic": "sums"})
    assert asked(sample, genrm_template=template) == [
        {"role": "system", "content": "Grade sums."},
        {"role": "user", "content": f"[image]Sum?|{response}"},
    ]
    assert asked(answered(response), rm_type="boxed_genrm", genrm_template="{{ response }}")[0]["content"] == "7"


def test_judge_by_default_is_shown_a_label_only_if_there_is_one():
    assert "Reference answer:\n0\n" in asked(answered("7", label=0))[0]["content"]
    assert "Reference" not in asked(answered("7", label=None))[0]["content"]


def test_judge_may_queue_for_longer_than_the_reward_timeout():
    async def slow(messages):
        return await asyncio.sleep(0.05, "yes")

    assert [sample.reward for sample in score("abc", slow, reward_timeout=0.001, **JUDGE)] == [1, 1, 1]


def test_judge_that_is_lost_fails_the_group_and_no_sample():
    async def lost(messages):
        raise ServiceLostError("genrm died", ("genrm",))

    sample = answered("7")
    parts = [own("length"), {"name": "judge", "rm_type": "genrm"}]
    with pytest.raises(ServiceLostError) as caught:
        score([sample, "8"], lost, reward_parts=parts, reward_error_penalty=-1, **JUDGE)
    assert caught.value.names == ("genrm",)
    assert (sample.reward, sample.error) == (None, None)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rm_type": "genrm"}, "Set --genrm-model-path"),
        ({**JUDGE, "rm_type": "gsm8k"}, "no reward asks the judge"),
        ({**JUDGE, "genrm_template": "{{ respnse }}"}, "Did you mean 'response'"),
        ({**JUDGE, "genrm_template": "Is {response} right?"}, "never shows the judge the response"),
        ({**JUDGE, "genrm_template": "Hm.\n{{ response }"}, "line 2"),
        ({**JUDGE, "genrm_template": "{{ response }} {{ label }}"}, "sums, row 3: .*'label' is undefined"),
        ({**JUDGE, "genrm_template": "{{ response }} {{ metadata.rubric }}"}, "row 3: .*rubric"),
        ({**JUDGE, "genrm_template": [{"role": "assistant", "content": "{{ response }}"}]}, "end with a user"),
        ({**JUDGE, "genrm_verdicts": {"Yes": 1, "yes": 0}}, "letter case"),
        ({**JUDGE, "genrm_parser_path": "own.py:two"}, r"function of \(reply\)"),
        ({**JUDGE, "genrm_parser_path": "own.py:stars", "genrm_verdicts": {"a": 1, "b": 0}}, "Keep one"),
        ({"reward_parts": [own("length"), own("length")]}, "two parts are named 'length'"),
        ({"reward_parts": [{"name": "a"}]}, "needs either"),
        ({"reward_parts": [{"name": "a", "rm_type": "gsm8"}]}, "'a': .*Did you mean 'gsm8k'"),
        ({"reward_parts": [own("length"), {"name": "a", "rm_type": "gsm8k"}]}, "row 3: .*no label"),
        ({"reward_parts": [own("length")], "rm_type": "math"}, "Both --rm-type and --reward-parts"),
    ],
)
def test_judge_and_parts_refuse_mistakes_before_scoring(settings, cause):
    label = "7" if settings.get("rm_type") else None
    with pytest.raises((InputError, ValidationError), match=cause):
        Rewards(RewardConfig(**settings)).check([Prompt(tokens=[1], label=label, source="sums", metadata={"row": 3})])


def test_judge_may_serve_only_some_rows():
    rewards = Rewards(RewardConfig(rm_type="gsm8k", **JUDGE))
    plain, judged = Prompt(tokens=[1], label=1), Prompt(tokens=[1], metadata={"rm_type": "genrm"})
    rewards.check([judged, plain])
    rewards.check([plain], complete=False)
    with pytest.raises(InputError, match="no reward asks the judge"):
        rewards.check([plain])

    shown = []

    async def ask(messages):
        shown.append(messages[-1]["content"])
        return "no"

    rows = [answered("judged: 7", metadata=judged.metadata), answered("graded: 7")]
    assert [sample.reward for sample in score(rows, ask, rm_type="gsm8k", **ECHO)] == [0, 1]
    assert shown == ["judged: 7"]


def test_parts_add_up_by_weight_and_are_kept_apart():
    parts = [
        {"name": "exact", "weight": 2, "rm_type": "gsm8k"},
        {"name": "judge", "rm_type": "genrm"},
        own("length", -0.25),
    ]
    right, wrong, other = score(
        ["no, 7", "yes, 80", answered("7", metadata={"rm_type": "gsm8k"})], reward_parts=parts, **ECHO
    )
    assert (right.reward, right.rewards) == (0.75, {"exact": 1, "judge": 0, "length": 5})
    assert (wrong.reward, wrong.rewards) == (-0.75, {"exact": 0, "judge": 1, "length": 7})
    assert (other.reward, other.rewards) == (1, {})


def test_parts_may_score_a_whole_group():
    parts = [own("rank", 10), {"name": "exact", "rm_type": "gsm8k"}]
    assert [sample.reward for sample in score("976", reward_parts=parts, group_rm=True)] == [20, 11, 0]


@pytest.mark.parametrize("penalty", [None, -5])
def test_parts_give_no_score_if_one_fails(penalty):
    bad, good = score(["bad", "ok"], reward_parts=[own("length"), own("fussy", 0)], reward_error_penalty=penalty)
    assert (bad.reward, bad.rewards) == (penalty, {})
    assert bad.error.startswith("ZeroDivisionError: in the part fussy")
    assert (good.reward, good.error) == (2, None)


def test_parts_and_judge_paths_become_absolute(tmp_path):
    (tmp_path / "a-judge").mkdir()
    config = RewardConfig(reward_parts=[own("length")], genrm_parser_path="some.module.read", **JUDGE)
    moved = RewardConfig(**config.absolute_paths())
    assert moved.genrm_model_path == str(tmp_path / "a-judge")
    assert moved.genrm_parser_path == "some.module.read"
    assert moved.reward_parts[0].custom_rm_path == f"{tmp_path}/own.py:length"


def test_scorer_keeps_a_finite_reward_that_a_sample_arrives_with():
    samples = score([answered("7", 0.0), answered("7", float("nan")), "7"], rm_type="gsm8k")
    assert [sample.reward for sample in samples] == [0, None, 1]
    assert samples[1].error.startswith("invalid: ")


def test_scorer_shows_a_function_the_media_files_without_their_arrays():
    image = Media(kind="image", digest="0", positions=np.array([0]), inputs={"pixels": np.ones(3)}, file=b"PNG")

    async def reward(sample):
        return (sample.media[0].file, sample.media[0].inputs) == (b"PNG", {})

    (sample,) = score([answered("7", media=(image,))], options={"function": reward})
    assert (sample.reward, sample.media, list(image.inputs)) == (1, (image,), ["pixels"])


@pytest.mark.parametrize(("options", "reward"), [({"required": False}, 0), ({"agent_may_reward": True}, None)])
def test_scorer_may_have_no_reward(options, reward):
    Rewards(RewardConfig(), **options).check([Prompt(tokens=[1])])
    (sample,) = score(["7"], options=options)
    assert (sample.reward, sample.error is None) == (reward, reward is not None)
