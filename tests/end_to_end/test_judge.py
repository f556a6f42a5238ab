"""Tiny models that were trained to have a preference, as judges of a tiny policy."""

import json
import random
from pathlib import Path
from statistics import fmean

import pytest
import torch
from transformers import AutoTokenizer

from end_to_end.jobs import assert_refused, column, write_rows
from runkit.config_file import read_config, to_yaml
from tiny_models import CHARACTERS, CONTEXT, EOS, load_reference, save_tiny_model

STEPS = 10


def has_digit(text):
    return any(map(str.isdigit, text))


def train_judge(folder, approves):
    """Teach a model to answer yes or no to a text of up to four characters."""
    save_tiny_model(folder, seed=1)
    model, tokenizer, rng = load_reference(folder), AutoTokenizer.from_pretrained(folder), random.Random(0)
    for parameter in model.parameters():
        parameter.data *= 0.2 if parameter.ndim > 1 else 1
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(150):
        texts = ["".join(rng.choices(CHARACTERS, k=rng.choice([0, 1, 2, 3, 4, 4, 4, 4]))) for _ in range(32)]
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        verdicts = [("yes" if approves(text) else "no") + EOS for text in texts]
        batch = tokenizer(list(map(str.__add__, prompts, verdicts)), padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        for row, prompt in zip(labels, tokenizer(prompts)["input_ids"], strict=True):
            row[: len(prompt)] = -100
        optimizer.zero_grad()
        model(input_ids=batch["input_ids"], labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def likes_digits(tmp_path_factory):
    return train_judge(tmp_path_factory.mktemp("likes"), has_digit)


@pytest.fixture(scope="module")
def dislikes_digits(tmp_path_factory):
    return train_judge(tmp_path_factory.mktemp("dislikes"), lambda text: not has_digit(text))


def use_judge(folder, **settings):
    judge = {"genrm_model_path": str(folder), "genrm_template": "{{ response }}", "genrm_max_response_len": 4}
    values = read_config("job.yaml").values | judge | {"custom_rm_path": None} | settings
    Path("job.yaml").write_text(to_yaml(values))


def samples(run, step):
    return [json.loads(line) for line in Path(f"{run}/samples/{step}.jsonl").read_text().splitlines()]


def test_judge_teaches_the_policy_its_preference(job, likes_digits, dislikes_digits):
    shares = {}
    for run, judge in (("up", likes_digits), ("down", dislikes_digits)):
        use_judge(judge, num_rollout=STEPS, rollout_batch_size=8, n_samples_per_prompt=8, lr=1e-2)
        job.run(f"--save {run}")
        shares[run] = [fmean(has_digit(row["response"]) for row in samples(run, step)) for step in (1, STEPS)]

    assert 0.1 < shares["up"][0] == shares["down"][0] < 0.6
    assert shares["up"][1] > 0.85
    assert shares["down"][1] < 0.1


def test_judge_is_one_of_several_rewards_that_are_logged_apart(job, likes_digits):
    use_judge(likes_digits)
    parts = [
        {"name": "judge", "weight": 2, "rm_type": "genrm"},
        {"name": "own", "custom_rm_path": "my_rewards.py:varied"},
    ]
    job.run(f"--save run --reward-parts {json.dumps(parts, separators=(',', ':'))}")

    total, judge, own = (column("run", f"rollout/reward{name}") for name in ("", "/judge", "/own"))
    assert max(judge.values()) > 0
    assert total == pytest.approx({step: 2 * judge[step] + own[step] for step in (1, 2)})


def test_judge_whose_verdicts_are_unreadable_stops_the_run(job, tiny_model):
    use_judge(tiny_model())
    outcome = job.attempt("--save run")
    assert outcome.code == 1
    assert "has no verdict (yes or no)" in outcome.log


def test_judge_counts_a_prompt_past_its_context_as_an_error(job, likes_digits):
    use_judge(likes_digits, genrm_template="{{ metadata.rubric }}{{ response }}", num_rollout=1)
    write_rows("train.jsonl", [{"input": "a", "metadata": {"rubric": "x" * length}} for length in (0, CONTEXT)])
    job.run("--save run")

    assert column("run", "rollout/reward_errors") == {1: 4}
    failed = [row for row in samples("run", 1) if row["reward"] is None]
    assert [f"context of {CONTEXT}" in row["error"] for row in failed] == [True] * 4


def test_judge_is_shown_the_question_without_chat_markup(job, likes_digits):
    use_judge(likes_digits, genrm_template="{{ {'ab': response}[prompt] }}", apply_chat_template=True)
    write_rows("train.jsonl", [{"input": "ab"}] * 2)
    job.run("--save run")
    assert set(column("run", "rollout/reward_errors").values()) == {0}


def test_judge_without_a_chat_template_is_refused_in_a_dry_run(job, tmp_path):
    (save_tiny_model(tmp_path / "base") / "chat_template.jinja").unlink()
    use_judge("base")
    assert_refused(job.attempt("--dry-run"), "genrm_model_path", "no chat template")
