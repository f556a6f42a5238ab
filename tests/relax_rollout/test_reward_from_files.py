"""From a file to a score: labels as they were written, and files and rewards made for verl or TRL."""

import asyncio
import json
from decimal import Decimal
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from relax_core import InputError, Sample
from relax_rollout import DataConfig, RewardConfig, Rewards, load_data

TEXT_LABELS = ["007", "1,000", "1e3", "1.50", "42"]
BARE_NUMBERS = ["1e3", "1.50", "42", "1E-5", "0.12345678901234567891"]
VALUES = {"007": "7", "1,000": "1000", "1e3": "1000", "1.50": "1.5", "1E-5": "0.00001"}
ASKED = [{"role": "user", "content": "3 + 4?"}]
VERL_ROW = {
    "data_source": "own/sums",
    "prompt": ASKED,
    "ability": "math",
    "reward_model": {"style": "rule", "ground_truth": "7"},
    "extra_info": {"split": "train", "index": 0, "row": "front"},
    "input": "left over",
    "label": "left over",
}


class ByteTokenizer:
    bos_token_id = None
    chat_template = "any"

    def get_added_vocab(self):
        return {}

    def __call__(self, texts, **options):
        return {"input_ids": [list(text.encode()) for text in texts]}

    def apply_chat_template(self, messages, **options):
        return "".join(f"<{message['role']}>{message['content']}" for message in messages)


@pytest.fixture
def load(tmp_path):
    def load(name, content, **settings):
        path = tmp_path / name
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(content, path)
        else:
            path.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
        config = DataConfig(prompt_data=str(path), **settings)
        return list(load_data(config, ByteTokenizer(), seed=0, max_prompt_tokens=99).prompts())

    return load


def score(prompts, responses, function=None, **settings):
    async def answered(prompt, response):
        sample = Sample.from_prompt(prompt)
        sample.append_sampled(list(response.encode()), [0] * len(response), [3] * len(response))
        sample.response = response
        return sample

    async def run():
        config, args = RewardConfig(reward_workers=1, **settings), SimpleNamespace(num_rollout=20)
        rewards = Rewards(config, function=function, args=args)
        rewards.check(prompts)
        try:
            return await rewards.score([answered(*pair) for pair in zip(prompts, responses, strict=True)])
        finally:
            await rewards.close()

    return asyncio.run(run())


def rewards_of(*args, **settings):
    return [sample.reward for sample in score(*args, **settings)]


def json_rows(labels):
    return [f'{{"input": "q", "label": {label}}}' for label in labels]


def table(labels, kind=None):
    return pyarrow.table({"input": ["q"] * len(labels), "label": pyarrow.array(labels, kind)})


@pytest.fixture
def labelled(load):
    """Prompts from every format, and the label that was written for each."""
    quoted = list(map(json.dumps, TEXT_LABELS))
    files = [
        ("a.csv", "input,label\n" + "".join(f"q,{label}\n" for label in quoted), TEXT_LABELS),
        ("a.tsv", "input\tlabel\n" + "".join(f"q\t{label}\n" for label in TEXT_LABELS), TEXT_LABELS),
        ("a.jsonl", "\n".join(json_rows(quoted + BARE_NUMBERS)), TEXT_LABELS + BARE_NUMBERS),
        ("a.json", f"[{','.join(json_rows(quoted + BARE_NUMBERS))}]", TEXT_LABELS + BARE_NUMBERS),
        ("a.parquet", table(TEXT_LABELS), TEXT_LABELS),
        ("a.parquet", table([42]), ["42"]),
        ("a.parquet", table([Decimal("1.50")]), ["1.50"]),
        ("a.parquet", table([0.1], "float32"), ["0.1"]),
    ]
    return [prompt for *file, _ in files for prompt in load(*file)], [text for *_, texts in files for text in texts]


def test_labels_reach_a_worker_as_written(labelled):
    assert set(rewards_of(*labelled, lambda sample: str(sample.label) == f"{sample.label}" == sample.response)) == {1}


def test_labels_that_are_json_numbers_stay_numbers(load):
    labels = [prompt.label for prompt in load("a.jsonl", "\n".join(json_rows(["1e3", "1.50", "42"])))]
    assert (labels, json.dumps(labels)) == ([1000, 1.5, 42], "[1000.0, 1.5, 42]")


@pytest.mark.parametrize(
    ("rm_type", "form", "by_value"),
    [
        ("gsm8k", "It is %s.", True),
        ("math", r"\boxed{%s}", True),
        ("dapo", "Answer: %s", True),
        ("multiple_choice", "<answer>%s</answer>", False),
        ("f1", "%s", None),
    ],
)
def test_labels_match_under_the_built_in_rewards(labelled, rm_type, form, by_value):
    prompts, written = labelled
    assert set(rewards_of(prompts, [form % text for text in written], rm_type=rm_type)) == {1}
    if by_value is not None:
        respelled = rewards_of(prompts, [form % VALUES.get(text, text) for text in written], rm_type=rm_type)
        assert respelled == [by_value or text not in VALUES for text in written]


def test_verl_file_and_function_work_as_they_are(load):
    [prompt] = load("train.parquet", pyarrow.Table.from_pylist([VERL_ROW]))
    assert (prompt.text, prompt.label, prompt.metadata["split"]) == ("<user>3 + 4?", "7", "train")

    def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
        assert (data_source, kwargs) == ("own/sums", {})
        assert extra_info == VERL_ROW["extra_info"] | {"num_turns": 2, "rollout_reward_scores": {}}
        return {"score": 0.5, "pred": "7"} if solution_str == ground_truth else -1.0

    assert rewards_of([prompt] * 2, ["7", "8"], compute_score) == [0.5, -1]
    assert rewards_of([prompt] * 2, ["7", "8"], rm_type="gsm8k") == [1, 0]


def test_verl_keys_give_way_to_the_users(load):
    [prompt] = load("a.jsonl", [VERL_ROW], input_key="input", label_key="ability")
    assert (prompt.text, prompt.label) == ("left over", "math")


def test_verl_functions_may_take_fewer_arguments_or_a_batch(load):
    async def short(solution_str, ground_truth, method="strict"):
        return solution_str == ground_truth

    async def batch(data_sources, solution_strs, ground_truths, extra_infos):
        assert (data_sources, ground_truths, len(extra_infos)) == (["quiz"] * 2, ["7"] * 2, 2)
        return [{"score": int(text)} for text in solution_strs]

    prompts = load("quiz.csv", "input,label\nq,7\n") * 2
    assert rewards_of(prompts, ["7", "8"], short) == [1, 0]
    assert rewards_of(prompts, ["7", "8"], batch) == [7, 8]
    with pytest.raises(InputError, match="needs 'scale'"):
        Rewards(RewardConfig(), function=lambda solution_str, scale: 1)


@pytest.mark.parametrize(
    ("prompt", "templated", "seen"), [("3 + 4?", False, "3 + 4?"), ("3 + 4?", True, ASKED), (ASKED, False, ASKED)]
)
def test_trl_function_gets_the_form_of_its_prompts(load, prompt, templated, seen):
    calls = []

    async def reward(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **columns):
        log_extra("seen", completions)
        log_metric("count", 2)
        calls.append((prompts, completions, completion_ids, vars(trainer_state), columns))
        return [1.0, 0]

    rows = [{"prompt": prompt, "solution": "7", "metadata": {"level": 1}}]
    assert rewards_of(load("a.jsonl", rows, apply_chat_template=templated) * 2, ["7", "no"], reward) == [1, 0]
    completions = [[{"role": "assistant", "content": text}] if seen == ASKED else text for text in ("7", "no")]
    columns = {"solution": ["7"] * 2, "metadata": [{"level": 1}] * 2}
    assert calls == [([seen] * 2, completions, [[55], [110, 111]], {"global_step": 3, "max_steps": 20}, columns)]


def test_trl_none_leaves_a_part_out_and_is_never_a_score(load, tmp_path):
    (tmp_path / "trl_style.py").write_text(
        "def number(completions, **kwargs):\n"
        "    return [float(text) if text.isdigit() else None for text in completions]\n"
        "async def long(completion_ids, **kwargs):\n"
        "    return [len(ids) if len(ids) > 1 else float('nan') for ids in completion_ids]\n"
    )
    parts = [
        {"name": name, "weight": weight, "custom_rm_path": f"{tmp_path}/trl_style.py:{name}"}
        for name, weight in {"number": 1, "long": 0.5}.items()
    ]
    samples = score(load("a.csv", "prompt\nq\n") * 4, ["10", "7", "abc", "a"], reward_parts=parts)
    assert [sample.reward for sample in samples] == [11, 7, 1.5, None]
    assert [list(sample.rewards) for sample in samples] == [["number", "long"], ["number"], ["long"], []]
    assert samples[-1].error.startswith("skipped: ")


def test_trl_function_is_told_of_a_column_that_the_data_lacks(load):
    with pytest.raises(InputError, match=r"a, row 2: .*the column 'solution'.*Did you mean 'solutions'"):
        score(load("a.csv", "prompt,solutions\nq,7\n"), ["7"], lambda completions, solution, **kwargs: [1])
