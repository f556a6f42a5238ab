"""The order of training prompts, evaluation sets and the length limit."""

import json
from collections import Counter

import pytest

from relax_core import InputError
from relax_rollout import ContinuedStream, DataConfig, Source, StreamPosition, load_data


class ByteTokenizer:
    bos_token_id = None
    chat_template = None

    def __call__(self, texts, **options):
        return {"input_ids": [list(text.encode()) for text in texts]}


def load(*, seed=0, room=100, **options):
    return load_data(DataConfig(**options), ByteTokenizer(), seed=seed, max_prompt_tokens=room)


def texts(stream, indices):
    return [stream.draw(index).text for index in indices]


@pytest.fixture
def write(tmp_path):
    def write(name, prompts, key="input", **columns):
        path = tmp_path / f"{name}.jsonl"
        path.write_text("".join(json.dumps({key: prompt, **columns}) + "\n" for prompt in prompts))
        return str(path)

    return write


def test_stream_repeats_the_file_in_order(write):
    stream = load(prompt_data=write("a", ["a", "bcd", "ef"]), rollout_shuffle=False).train
    assert [bytes(stream.draw(index).tokens) for index in range(4)] == [b"a", b"bcd", b"ef", b"a"]
    assert texts(stream, [3 * 10**20 + 1]) == ["bcd"]
    assert (len(stream), stream.longest) == (3, 3)


def test_stream_reshuffles_each_epoch_from_the_seed_and_index_alone(write):
    options = {"prompt_data": write("a", "abcdefghij"), "rollout_shuffle": True}
    drawn = texts(load(**options).train, range(50))
    epochs = ["".join(drawn[start : start + 10]) for start in range(0, 50, 10)]
    assert all(sorted(epoch) == list("abcdefghij") for epoch in epochs)
    assert len(set(epochs)) == 5
    scattered = [index * 17 % 50 for index in range(50)]
    assert texts(load(**options).train, scattered) == [drawn[index] for index in scattered]
    assert texts(load(seed=-1, **options).train, range(50)) != drawn


@pytest.mark.parametrize("weights", [(1, 1, 1), (0.7, 0.2, 0.1), (1, 30, 2.5)])
def test_stream_mixes_by_weight_and_finishes_each_pass_over_a_source(write, weights):
    rows = {"x": "abc", "y": "defghij", "z": "kl"}
    shares = {name: weight / sum(weights) for name, weight in zip(rows, weights, strict=True)}
    sources = [Source(path=write(name, rows[name]), weight=w) for name, w in zip(rows, weights, strict=True)]
    stream = load(prompt_data=sources, rollout_shuffle=True).train
    prompts = [stream.draw(index) for index in range(600)]
    for start in range(0, 560, 7):
        counts = Counter(prompt.source for prompt in prompts[start : start + 40])
        assert all(abs(counts[name] - 40 * share) < 2 for name, share in shares.items())
    for name, letters in rows.items():
        drawn, size = [prompt.text for prompt in prompts if prompt.source == name], len(letters)
        assert all(sorted(drawn[end - size : end]) == list(letters) for end in range(size, len(drawn), size))


def test_stream_is_unchanged_by_edits_to_a_drawn_prompt(write):
    stream = load(prompt_data=write("a", "a", label=[1], metadata={"tests": [2]})).train
    first = stream.draw(0)
    first.label.clear()
    first.metadata["tests"].clear()
    assert (stream.draw(0).label, stream.draw(0).metadata["tests"]) == ([1], [2])


def test_stream_fingerprint_follows_the_data_and_not_its_path(write):
    def fingerprint(name="a", prompts=("ab", "c"), label=1, weight=1, **options):
        sources = [Source(path=write(name, prompts, label=label), weight=weight), Source(path=write("other", "z"))]
        return load(prompt_data=sources, **options).train.fingerprint

    assert fingerprint(name="moved") == fingerprint()
    changes = [
        {},
        {"prompts": ("ab", "d")},
        {"prompts": ("c", "ab")},
        {"prompts": ("a", "bc")},
        {"label": "1"},
        {"weight": 2},
        {"seed": 1},
        {"rollout_shuffle": False},
    ]
    assert len({fingerprint(**change) for change in changes}) == len(changes)


@pytest.mark.parametrize(("room", "asked"), [(3, None), (3, 50), (50, 3)])
def test_loading_drops_and_counts_prompts_past_the_smaller_limit(write, caplog, room, asked):
    path = write("a", ["abc", "abcd", "a", "abcde"])
    evals = {"a": write("b", ["x", "wxyz"]), "short": write("c", "y")}
    data = load(prompt_data=path, eval_prompt_data=evals, room=room, rollout_max_prompt_len=asked)
    assert [prompt.text for prompt in data.prompts()] == ["abc", "a", "x", "y"]
    assert data.too_long == {"a": 2, "eval/a": 1}
    assert "dropped 2 of 4 prompts longer than 3 tokens" in caplog.text
    assert "line 2 (4 tokens), line 4 (5 tokens)" in caplog.text


def test_loading_refuses_a_source_with_nothing_left(write):
    with pytest.raises(InputError, match=r"longer than 2 tokens \(rollout_max_prompt_len\). The shortest has 3"):
        load(prompt_data=write("a", ["abcd", "abc"]), rollout_max_prompt_len=2)


def test_loading_keeps_order_across_tokenizer_batches(write):
    prompts = [f"{number} " + "x" * 90 for number in range(6000)]
    assert [bytes(prompt.tokens).decode() for prompt in load(prompt_data=write("a", prompts)).prompts()] == prompts


def test_stream_mixes_a_file_sorted_by_task_by_default(write):
    stream = load(prompt_data=write("a", [f"{task}{number}" for task in "abcd" for number in range(64)])).train
    for step in range(16):
        assert len({text[0] for text in texts(stream, range(16 * step, 16 * step + 16))}) > 1


def test_loading_takes_some_of_every_task_for_a_smaller_evaluation_set(write):
    def taken(tasks, count, seed=0):
        path = write("a", [f"{task}{number}" for number, task in enumerate(tasks)])
        data = load(eval_prompt_data={"heldout": path}, eval_max_prompts=count, seed=seed)
        return [prompt.text for prompt in data.evals["heldout"]]

    by_task = "a" * 50 + "b" * 100 + "c" * 50
    assert "".join(text[0] for text in taken(by_task, 8)) == "aabbbbcc"
    assert taken(by_task, 8, seed=1) == taken(by_task, 8)
    assert {text[0] for text in taken("ab" * 100, 20)} == {"a", "b"}
    assert taken("abc", 5) == ["a0", "b1", "c2"]


def test_loading_gives_an_agent_empty_prompts_with_seeds_that_never_repeat():
    config = DataConfig(prompt_data="builtin:empty", eval_prompt_data={"heldout": "builtin:empty/heldout"})
    data = load_data(config, ByteTokenizer(), seed=0, max_prompt_tokens=100, takes_turns=True)
    prompts = [*map(data.train.draw, range(2 * len(data.train) + 5)), *data.evals["heldout"]]
    assert len({prompt.metadata["seed"] for prompt in prompts}) == len(prompts)
    assert not any(prompt.tokens or prompt.messages for prompt in prompts)
    with pytest.raises(InputError, match="builtin:empty has no prompts"):
        load(prompt_data="builtin:empty")


def test_loading_can_take_the_first_rows_of_each_evaluation_set(write):
    path = write("a", "abcd", key="q", answer=1, other=2)
    options = {"eval_prompt_data": {"heldout": path}, "eval_max_prompts": 2, "eval_subset": "first"}
    data = load(input_key="q", label_key="answer", **options)
    assert data.train is None
    assert [(p.text, p.label, p.source) for p in data.evals["heldout"]] == [("a", 1, "heldout"), ("b", 1, "heldout")]
    assert (
        load(eval_input_key="q", label_key="answer", eval_label_key="other", **options).evals["heldout"][0].label == 2
    )
    with pytest.raises(InputError, match=r"no column 'input' \(eval_input_key\)"):
        load(**options)


@pytest.mark.parametrize(
    ("prompt_data", "message"),
    [([], "prompt_data is empty"), ("", "prompt_data is empty"), (["a/x.csv", "b/x.csv"], "sources called 'x'")],
)
def test_loading_refuses_an_unusable_list_of_sources(prompt_data, message):
    with pytest.raises(InputError, match=message):
        load(prompt_data=prompt_data)


@pytest.mark.parametrize("issued", [0, 3, 5, 12])
def test_continued_stream_keeps_an_unchanged_sources_order_through_two_changes(write, issued):
    old, new = write("old", "abcde"), write("new", "VWXYZ")
    alone = load(prompt_data=old).train
    position = ContinuedStream(alone, StreamPosition()).position(1, issued, [])
    mixed = ContinuedStream(load(prompt_data=[Source(path=old), Source(path=new, weight=2)]).train, position)
    drawn = texts(mixed, range(issued, issued + 12))
    again = ContinuedStream(alone, mixed.position(2, issued + 12, []))
    own = [text for text in drawn if text.islower()] + texts(again, range(issued + 12, issued + 20))
    assert own == texts(alone, range(issued, issued + 12))
    assert sorted([text for text in drawn if text.isupper()][:5]) == list("VWXYZ")


def test_continued_stream_owes_a_turn_to_waiting_new_and_repeated_rows(write):
    before = load(prompt_data=write("a", "aabcde"), rollout_shuffle=False).train
    position = ContinuedStream(before, StreamPosition()).position(1, issued=4, waiting=[1, 2])
    after = ContinuedStream(load(prompt_data=write("renamed", "xcbaae"), rollout_shuffle=False).train, position)
    assert "".join(texts(after, [1, 2, *range(4, 12)])) == "xbae" + "xcbaae"
    assert (after.draws_left(1), after.draws_left(2)) == (4, 10)
