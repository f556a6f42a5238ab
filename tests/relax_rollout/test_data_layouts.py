"""The same prompt from every container and common layout."""

import csv
import gzip
import json
from functools import cache
from pathlib import Path

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from relax_core import InputError
from relax_rollout import DataConfig, load_data
from tiny_models import _tokenizer

# It prints every key that it is given, so that a stray null or a second encoding shows in the text.
TEMPLATE = (
    "{{ (tools or []) | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
tokenizer = cache(_tokenizer)


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    Path("set").mkdir()


def jsonl(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def json_array(rows, name="rows.json"):
    Path(name).write_text(json.dumps(rows, indent=1))
    return name


def csv_of_json(rows, name="rows.csv"):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    return name


def pyarrow_parquet(rows, name="rows.parquet"):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    return name


def gzipped(rows, name):
    Path(name).write_bytes(gzip.compress(Path(jsonl(rows)).read_bytes()))


def dataset_of(rows):
    """Made from JSON, it holds objects of unlike shapes as JSON text."""
    return datasets.Dataset.from_json(jsonl(rows))


def saved_by(location, save):
    def container(rows):
        save(rows)
        return location

    return container


CONTAINERS = {
    "jsonl": jsonl,
    "json": json_array,
    "csv": csv_of_json,
    "csv-pandas": saved_by("rows.csv", lambda rows: pandas.DataFrame(rows).to_csv("rows.csv")),
    "csv-datasets": saved_by("rows.csv", lambda rows: dataset_of(rows).to_csv("rows.csv")),
    "parquet-pyarrow": pyarrow_parquet,
    "parquet-pandas": saved_by("a.parquet", lambda rows: pandas.DataFrame(rows).to_parquet("a.parquet")),
    "parquet-datasets": saved_by("a.parquet", lambda rows: dataset_of(rows).to_parquet("a.parquet")),
    "hf-jsonl": saved_by("hf:set", lambda rows: jsonl(rows, "set/train.jsonl")),
    "hf-json": saved_by("hf:set", lambda rows: json_array(rows, "set/train.json")),
    "hf-gzip": saved_by("hf:set", lambda rows: gzipped(rows, "set/train.jsonl.gz")),
    "hf-csv": saved_by("hf:set", lambda rows: csv_of_json(rows, "set/train.csv")),
    "hf-parquet": saved_by("hf:set", lambda rows: pyarrow_parquet(rows, "set/train.parquet")),
    "hf-slice": saved_by("hf:set@train[:9]", lambda rows: jsonl(rows, "set/train.jsonl")),
    "hf-saved": saved_by("hf:set", lambda rows: dataset_of(rows).save_to_disk("set")),
}


def load(location, *, chosen=(), **settings):
    tokenizer().chat_template = TEMPLATE
    config = DataConfig(prompt_data=location, **settings)
    return load_data(config, tokenizer(), seed=0, max_prompt_tokens=10_000, chosen=chosen)


def prompts(location, **settings):
    return list(load(location, **settings).prompts())


def texts(location, **settings):
    return [prompt.text for prompt in prompts(location, **settings)]


def user(content):
    return {"role": "user", "content": content}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def history(*calls, content=""):
    called = {"role": "assistant", "content": content, "tool_calls": list(calls)}
    return [user("Go."), called, {"role": "tool", "content": "42"}]


def shown(tools, *calls):
    return f"{json.dumps(tools)}<user>Go.<assistant>{json.dumps(calls)}<tool>42<assistant>"


@pytest.mark.parametrize("container", CONTAINERS)
def test_tools_and_calls_give_the_same_prompt_from_every_container(container):
    tools = [[tool("book", room={"type": "string"})], [tool("count", limit={"type": "integer", "minimum": 1})]]
    calls = [call("book", {"room": "007"}), call("count", {"limit": 3, "only": {"tags": ["a", "b"]}})]
    rows = [{"prompt": history(made), "tools": offered} for offered, made in zip(tools, calls, strict=True)]
    assert texts(CONTAINERS[container](rows)) == [shown(tools[0], calls[0]), shown(tools[1], calls[1])]


@pytest.mark.parametrize("container", ["jsonl", "json", "csv", "hf-jsonl", "hf-json", "parquet-datasets"])
def test_a_null_that_the_row_has_itself_is_kept(container):
    tools = [[tool("book", room={"default": None})], [tool("count")]]
    calls = [call("book", {"room": None, "day": "2024-05-01"}), call("count", {})]
    rows = [{"prompt": history(made), "tools": offered} for offered, made in zip(tools, calls, strict=True)]
    assert texts(CONTAINERS[container](rows)) == [shown(tools[0], calls[0]), shown(tools[1], calls[1])]


@pytest.mark.parametrize("container", ["jsonl", "parquet-pyarrow", "parquet-datasets", "hf-jsonl", "hf-saved"])
@pytest.mark.parametrize(
    "labels",
    [[["$2$"], ["a", "b"]], [4.5e33, 0.1], ["007", "2024-05-01"], [{"city": "Lima"}, {"count": 3}]],
    ids=["lists", "floats", "texts", "objects"],
)
def test_labels_and_metadata_arrive_as_written(container, labels):
    rows = [{"prompt": "q", "label": label, "metadata": {f"k{n}": n}} for n, label in enumerate(labels)]
    loaded = prompts(CONTAINERS[container](rows))
    assert [prompt.label for prompt in loaded] == labels
    assert [prompt.metadata.get("k1", "absent") for prompt in loaded] == ["absent", 1]


def test_a_json_dataset_keeps_labels_of_mixed_types_and_dates():
    for name, labels in {"train": ["42", 42, "x", 2.5], "test": ["2024-05-01", "1999-12-31"]}.items():
        jsonl([{"prompt": "q", "label": label} for label in labels], f"set/{name}.jsonl")
        assert [repr(prompt.label) for prompt in prompts(f"hf:set@{name}")] == list(map(repr, labels))


def test_a_list_of_float32_labels_keeps_its_short_spelling():
    labels = pyarrow.array([[0.1]], pyarrow.list_(pyarrow.float32()))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["q"], "label": labels}), "a.parquet")
    assert prompts("a.parquet")[0].label == [0.1]


@pytest.mark.parametrize("container", ["jsonl", "parquet-pyarrow", "csv"])
@pytest.mark.parametrize(
    "called",
    [
        {"content": None, "tool_calls": [call("book", '{"room":"Ré"}')]},
        {"tool_calls": [{"name": "book", "arguments": {"room": "Ré"}}]},
        {"content": "", "tool_calls": json.dumps([call("book", {"room": "Ré"})])},
        {"content": None, "function_call": {"name": "book", "arguments": '{"room": "Ré"}'}},
    ],
    ids=["openai", "bare", "text", "function-call"],
)
def test_every_form_of_a_call_gives_the_same_messages(container, called):
    rows = [{"prompt": [user("Go."), {"role": "assistant", **called}, {"role": "tool", "content": "42"}]}]
    [prompt] = prompts(CONTAINERS[container](rows))
    assert list(prompt.messages) == history(call("book", {"room": "Ré"}))


def test_a_call_keeps_its_id_and_a_tool_may_return_any_value():
    messages = history({"id": "c1"} | call("now", ""))
    messages[2] = {"role": "tool", "tool_call_id": "c1", "content": {"hour": 9}}
    [prompt] = prompts(jsonl([{"prompt": messages}]))
    assert prompt.messages[1]["tool_calls"] == [{"id": "c1"} | call("now", {})]
    assert prompt.messages[2] == {"role": "tool", "tool_call_id": "c1", "content": '{"hour": 9}'}


@pytest.mark.parametrize("container", ["jsonl", "parquet-pyarrow", "hf-jsonl", "csv-pandas", "csv-datasets"])
def test_content_parts_read_as_their_text(container):
    parts = [{"type": "text", "text": "Name "}, {"type": "input_text", "text": "a river."}]
    assert texts(CONTAINERS[container]([{"prompt": [user(parts)]}])) == ["[]<user>Name a river.<assistant>"]


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.mark.parametrize("container", ["jsonl", "parquet-pyarrow", "csv"])
def test_sharegpt_loads_and_its_answer_becomes_the_label(container):
    made = json.dumps({"name": "book", "arguments": {"room": "7"}})
    turns = sharegpt(("human", "Go."), ("function_call", made), ("observation", "42"), ("gpt", "Booked."))
    rows = [{"conversations": turns, "system": "Be brief.", "tools": json.dumps([tool("book")])}]
    [prompt] = prompts(CONTAINERS[container](rows))
    assert prompt.text == shown([tool("book")], call("book", {"room": "7"})).replace("<u", "<system>Be brief.<u")
    assert prompt.label == "Booked."


def test_a_closing_answer_is_never_shown_unless_the_model_goes_on_from_it():
    messages = [user("2+2?"), {"role": "assistant", "content": "It is"}]
    [prompt] = prompts(jsonl([{"messages": messages, "label": 4}]))
    assert (prompt.text, prompt.label) == ("[]<user>2+2?<assistant>", 4)
    assert prompt.metadata["row_columns"]["messages"] == messages
    going_on = {"apply_chat_template_kwargs": {"continue_final_message": True}}
    assert texts("rows.jsonl", **going_on) == ["[]<user>2+2?<assistant>It is"]
    with pytest.raises(InputError, match="line 1: the prompt ends with an assistant message"):
        load(jsonl([{"prompt": messages}]))


def test_alpaca_keeps_the_instruction():
    rows = [{"instruction": "Translate.", "input": "chat"}, {"instruction": "Sing.", "input": ""}]
    assert texts(jsonl(rows)) == ["Translate.\n\nchat", "Sing."]
    assert texts(jsonl(rows[:1]), input_key="input") == ["chat"]


@pytest.mark.parametrize(
    "text", ['[{"role": "user", "content": "a"}] Is this valid?', '[{"role": "user", "id": 7}]', "[{x}]", "[1, 2]"]
)
def test_a_text_about_json_stays_text(text):
    assert texts(csv_of_json([{"prompt": text}])) == [text]


def test_a_tools_column_is_read_unless_it_holds_something_else_or_is_turned_off():
    rows = [{"prompt": [user("a")], "tools": cell} for cell in (["saw"], "a saw", None, [tool("cut")])]
    assert [prompt.tools for prompt in prompts(jsonl(rows))] == [(), (), (), (tool("cut"),)]
    assert not any(prompt.tools for prompt in prompts("rows.jsonl", tool_key=""))


def test_other_tools_parameters_are_left_out_of_a_file_saved_from_a_table():
    rows = [{"prompt": [user("a")], "tools": [tool("cut", depth={"type": "number"}, room=None)]}]
    assert prompts(jsonl(rows))[0].tools == (tool("cut", depth={"type": "number"}),)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": history(call("book", '{"room": '))}, "'arguments' of tool call 1 in message 2 .* is broken"),
        ({"prompt": history(call("book", "[1]"))}, "must be an object, but is a list"),
        ({"prompt": history({"arguments": {}})}, "tool call 1 in message 2 of 'prompt' must be an object with"),
        ({"prompt": [user("a") | {"tool_calls": [call("book", {})]}]}, "only an assistant makes"),
        ({"prompt": [user([{"type": "txt", "text": "a"}])]}, "part 1 of message 1 .* Did you mean 'text'"),
        ({"prompt": [user([{"type": "text"}])]}, "'text' in part 1 .* is null"),
        ({"prompt": [user([{"type": "image"}])]}, "1 image part.* without a file, but the row has 0"),
        ({"prompt": sharegpt(("narrator", "a"))}, "unknown role 'narrator'"),
        ({"prompt": sharegpt(("gpt", "a"))}, "is empty"),
        ({"prompt": '[{"role": "user", "content": "cut sh'}, "list of messages in 'prompt' .* is broken"),
        ({"prompt": "[{'role': 'user', 'content': 'a'} ... {'role': 'user', 'content': 'b'}]"}, "is broken"),
        ({"prompt": [user("a")], "tools": '[{"name": '}, "'tools' .* is broken"),
    ],
)
def test_a_mistake_in_a_layout_names_its_row(row, message):
    with pytest.raises(InputError, match=f"^rows.jsonl, line 2: .*{message}"):
        load(jsonl([{"prompt": "fine"}, row]))


@pytest.mark.parametrize("saved", [False, True])
def test_an_evaluation_set_is_a_datasets_test_split_unless_one_is_named(saved):
    splits = {name: [{"prompt": name}] for name in ("train", "validation", "test")}
    if saved:
        datasets.DatasetDict({k: datasets.Dataset.from_list(rows) for k, rows in splits.items()}).save_to_disk("set")
    else:
        for name, rows in splits.items():
            jsonl(rows, f"set/{name}.jsonl")
    evals = {"eval_prompt_data": {"a": "hf:set", "b": "hf:set@validation"}}
    assert texts("hf:set", **evals) == ["train", "test", "validation"]
    assert texts("hf:set", **DataConfig.upgrade_format_1(evals)) == ["train", "train", "validation"]


@pytest.mark.parametrize(
    ("location", "settings", "message"),
    [
        ("builtin:sums/heldout", {"label_key": "answer"}, "label_key has no effect"),
        ("rows.jsonl", {"metadata_key": "extra"}, "no row has that column"),
        ("rows.jsonl", {"tool_key": "kit"}, "no row has tools"),
        ("rows.jsonl", {"csv_delimiter": ";"}, "no source is a .csv file"),
        ("rows.jsonl", {"system_prompt": "Be kind."}, "a system message of its own"),
        ("rows.jsonl", {"apply_chat_template": False}, "every prompt is a list of messages"),
        ("rows.jsonl", {"apply_chat_template_kwargs": {"enable_thinking": False}}, "never reads 'enable_thinking'"),
    ],
)
def test_a_setting_that_changes_no_row_is_refused_if_it_was_chosen(location, settings, message):
    jsonl([{"prompt": [{"role": "system", "content": "Be brief."}, user("a")]}])
    load(location, **settings)
    with pytest.raises(InputError, match=message):
        load(location, chosen=settings, **settings)


def test_a_setting_that_changes_one_source_is_accepted():
    csv_of_json([{"q": "a", "extra": {"level": 1}, "kit": [tool("cut")]}])
    settings = {"input_key": "q", "metadata_key": "extra", "tool_key": "kit", "csv_delimiter": ","}
    settings |= {"system_prompt": "Be kind.", "eval_prompt_data": {"sums": "builtin:sums/heldout"}}
    assert "Be kind." in texts("rows.csv", chosen=settings, **settings)[0]


@pytest.mark.parametrize(
    ("container", "labels", "stored"),
    [
        ("hf-jsonl", [2, 2.5], "bb51b5ebfc509569"),
        ("parquet-pyarrow", [{"x": 1}, {"y": 1}], "6315ead1ab22cf82"),
        ("jsonl", [4.5e33, ["a"]], "9faa6e84aa60aeb3"),
    ],
)
def test_a_fingerprint_stored_in_folder_format_1_still_holds(container, labels, stored):
    location = CONTAINERS[container]([{"prompt": "a", "image": "python:3.12", "label": label} for label in labels])
    assert load(location, rollout_shuffle=False).train.fingerprint.startswith(stored)


@pytest.mark.parametrize(("arguments", "converted"), [({"room": 7}, False), ('{"room": 7}', True)])
def test_data_says_whether_a_row_had_to_be_converted(arguments, converted):
    assert load(jsonl([{"prompt": history(call("book", arguments))}])).converted is converted
