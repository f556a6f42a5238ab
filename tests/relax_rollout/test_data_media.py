"""Rows with media files and with tools."""

import base64
import csv
import json
import shutil
from functools import cache
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from relax_core import InputError
from relax_rollout import DataConfig, limits, load_data
from relax_rollout.media import encoder
from tiny_models import _tokenizer
from tiny_multimodal import FAMILIES, feature_token_id, load_processor, tiny_multimodal, write_image, write_media

KEYS = {"image": "images"}
ADD = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "number"}}}}}
LOOK = {"type": "function", "function": {"name": "look", "parameters": {"properties": {"b": {"type": "string"}}}}}
TOOL_TEMPLATE = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{{ messages[-1].content }}"
TEXT_TEMPLATE = "{% for m in messages if m.content is string %}{{ m.content }}{% endfor %}"

processor_of = cache(lambda family: load_processor(tiny_multimodal(family)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The data's folder, which is not the working directory."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for seed, name in enumerate("ab"):
        write_image(Path(f"data/{name}.png"), seed=seed)


def load(rows, family="qwen3_vl", *, file="data/rows.jsonl", tools=(), **settings):
    if file.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    elif rows:
        Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    processor = processor_of(family) if family else None
    usual = {"prompt_data": file, "apply_chat_template": True, "rollout_shuffle": False}
    usual |= {"multimodal_keys": KEYS if family else {}}
    return load_data(
        DataConfig(**usual | settings),
        processor.tokenizer if processor else _tokenizer(),
        seed=0,
        max_prompt_tokens=1000,
        processor=processor,
        tools=tools,
    )


def files(data, index=0):
    return [item.file for item in data.train.draw(index).media]


def content(name):
    return Path(f"data/{name}.png").read_bytes()


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


def data_uri(name):
    return "data:image/png;base64," + base64.b64encode(content(name)).decode()


WHICH = {"type": "text", "text": "Which?"}
LAYOUTS = {
    "text": lambda: {"prompt": "Which?", "images": ["b.png", "a.png"]},
    "messages": lambda: {"prompt": [{"role": "user", "content": "Which?"}], "images": ["b.png", "a.png"]},
    "text-part": lambda: {"prompt": asking(WHICH), "images": ["b.png", "a.png"]},
    "bare-parts": lambda: {"prompt": asking(*[{"type": "image"}] * 2, WHICH), "images": ["b.png", "a.png"]},
    "indices": lambda: {
        "prompt": asking({"type": "image", "index": 1}, {"type": "image", "index": 0}, WHICH),
        "images": ["a.png", "b.png"],
    },
    "own-and-column": lambda: {
        "prompt": asking({"type": "image", "image": "b.png"}, {"type": "image"}, WHICH),
        "image": "a.png",
    },
    "openai": lambda: {
        "messages": asking(*({"type": "image_url", "image_url": {"url": data_uri(name)}} for name in "ba"), WHICH)
    },
    "llava": lambda: {
        "conversations": [{"from": "human", "value": "<image><image>Which?"}, {"from": "gpt", "value": "b"}],
        "image": ["b.png", "a.png"],
    },
}


@pytest.mark.parametrize("file", ["data/rows.jsonl", "data/rows.parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_media_of_every_layout_reach_the_model_with_no_settings(layout, file):
    marked = load([{"input": "<image><image>Which?", "images": ["b.png", "a.png"]}]).train.draw(0)
    data = load([LAYOUTS[layout]()], file=file, multimodal_keys={}, apply_chat_template=None)
    assert files(data) == [content("b"), content("a")]
    assert (data.train.draw(0).tokens, data.trained_media) == (marked.tokens, {"image"})
    with pytest.raises(InputError, match="1: the row has image files, but the model takes no image"):
        load(None if file.endswith("jsonl") else [LAYOUTS[layout]()], None, file=file)


def test_media_of_a_kind_that_no_key_names_are_still_read():
    clip = write_media(Path("data"), "video")
    data = load([{"prompt": "Alike?", "images": "a.png", "video": clip.name}], multimodal_keys=KEYS)
    assert files(data) == [content("a"), clip.read_bytes()]


def test_media_of_a_saved_dataset_reach_the_model():
    import datasets

    rows = datasets.Dataset.from_list([{"prompt": asking({"type": "image"}, WHICH), "image": "data/a.png"}])
    rows.cast_column("image", datasets.Image()).save_to_disk("set")
    assert files(load(None, prompt_data="hf:set", multimodal_keys={})) == [content("a")]


def test_media_marker_of_a_kind_that_is_turned_off_is_plain_text():
    data = load([{"prompt": "Add a <video> tag.", "image": "a.png"}], multimodal_keys={"video": ""})
    assert "Add a <video> tag." in data.train.draw(0).text
    assert files(data) == [content("a")]


def test_media_with_no_marker_open_the_first_user_message_of_any_row():
    turns = [("system", "Look."), ("user", "One."), ("assistant", "Ok."), ("user", "Two.")]
    rows = [{"prompt": "No image."}, {"prompt": [{"role": r, "content": c} for r, c in turns], "image": "a.png"}]
    contents = [message["content"] for message in load(rows, multimodal_keys={}).train.draw(1).messages]
    assert contents == ["Look.", [{"type": "image"}, {"type": "text", "text": "One."}], "Ok.", "Two."]


@pytest.mark.parametrize("family", [None, "qwen3_vl"])
def test_media_column_that_holds_no_files_or_is_turned_off_stays_a_column(family):
    for cell, keys in (("python:3.12-slim", {}), ("a.png", {"image": ""})):
        prompt = load([{"prompt": "Fix it.", "image": cell}], family, multimodal_keys=keys).train.draw(0)
        assert (prompt.media, prompt.metadata["row_columns"]["image"]) == ((), cell)


def test_media_cells_hold_paths_uris_bytes_and_lists():
    uri = data_uri("a")
    for cell in ("a.png", str(Path("data/a.png").absolute()), ["a.png"], uri, {"bytes": None, "path": "a.png"}):
        assert files(load([{"input": "<image>", "images": cell}])) == [content("a")]
    for cell in (content("a"), [content("a")], {"bytes": content("a"), "path": "gone.png"}):
        assert files(load([{"input": "<image>", "images": cell}], file="data/rows.parquet")) == [content("a")]
    with Path("data/rows.csv").open("w", newline="") as file:
        rows = [("input", "images"), ("<image><image>", '["b.png", "a.png"]'), ("<image>", " a.png"), ("hi", "")]
        csv.writer(file).writerows(rows)
    data = load(None, file="data/rows.csv")
    assert [files(data, index) for index in range(3)] == [[content("b"), content("a")], [content("a")], []]


def test_media_fill_the_markers_in_order_across_messages_and_kinds():
    sound, clip = (write_media(Path("data"), kind) for kind in ("audio", "video"))
    turns = [("user", "<audio>x<image>"), ("assistant", "ok"), ("user", "<video><image>")]
    row = {"input": [{"role": role, "content": text} for role, text in turns]}
    row |= {"images": ["b.png", "a.png"], "own": {"sound": sound.name, "clip": clip.name}}
    data = load([row], "qwen3_omni_moe", multimodal_keys=KEYS | {"audio": "own.sound", "video": "own.clip"})
    assert files(data) == [sound.read_bytes(), content("b"), clip.read_bytes(), content("a")]


def test_media_file_past_the_limit_is_not_read():
    with Path("data/a.png").open("r+b") as file:
        file.truncate(limits.MAX_MEDIA_BYTES + 1)
    with pytest.raises(InputError, match=r"line 1: .*a\.png is larger than the limit of 256 MiB"):
        load([{"input": "<image>?", "images": "a.png"}])


@pytest.mark.parametrize("form", ["bytes", "uri"])
def test_media_of_a_verl_file_need_no_keys(form):
    image = {"bytes": content("a")} if form == "bytes" else {"image": Path("data/a.png").absolute().as_uri()}
    row = {"prompt": [{"role": "user", "content": "<image>?"}], "images": [image]}
    rows = [row | {"reward_model": {"ground_truth": "3"}}]
    data = load(rows, file="data/rows.parquet", multimodal_keys={})
    assert files(data) == [content("a")]
    assert "images" not in data.train.draw(0).metadata["row_columns"]
    with pytest.raises(InputError, match="row 1: the row has image files, but the model takes no image"):
        load(rows, None, file="data/rows.parquet")


@pytest.mark.parametrize("family", FAMILIES)
def test_media_rows_share_a_file_with_text_rows(family):
    rows = [{"input": "hi"}, {"input": "hi", "images": None}, {"input": "<image>hi", "images": "a.png"}]
    data = load(rows, family, system_prompt="Look.")
    for prompt in map(data.train.draw, (0, 1)):
        assert prompt.text == "<|start|>system\nLook.<|end|>\n<|start|>user\nhi<|end|>\n<|start|>assistant\n"
        assert not prompt.media
    prompt = data.train.draw(2)
    assert data.render(prompt.messages) == prompt.text
    assert data.train.longest == len(prompt.tokens)
    image_token = feature_token_id(family, "image")
    assert prompt.media[0].positions.tolist() == [at for at, token in enumerate(prompt.tokens) if token == image_token]


def test_media_positions_follow_a_dropped_second_bos():
    data = load([{"input": "<|start|><|start|><|image_pad|>", "images": "a.png"}], apply_chat_template=False)
    prompt = data.train.draw(0)
    assert prompt.media[0].positions.tolist() == list(range(1, len(prompt.tokens)))


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"images": "gone.png"}, {}, "there is no file .*data/gone.png"),
        ({"images": "."}, {}, "is not a file"),
        ({"images": "cut.png"}, {}, "cut.png cannot be read as image"),
        ({"images": "rows.jsonl"}, {}, "rows.jsonl cannot be read as image: it is none of PNG"),
        ({"images": "data:image/png;base64,AAAA"}, {}, "image 1 cannot be read"),
        ({"images": "data:image/png;base64,A!"}, {}, "URI is not valid"),
        ({"images": "https://example.invalid/a.png"}, {}, "never downloaded"),
        ({"images": 7}, {}, "one is a number"),
        ({"images": ["a.png", "b.png"]}, {}, r"1 <image> marker\(s\), but the row has 2"),
        ({"images": []}, {}, r"1 <image> marker\(s\), but the row has 0"),
        ({"image": "a.png"}, {}, "no column 'images'.*Did you mean 'image'"),
        ({}, {"multimodal_keys": {}}, "--multimodal-keys"),
        ({"input": "a", "photo": "a.png"}, {"multimodal_keys": {}}, "the column 'photo' has images"),
        ({"input": "a", "image": "a.png"}, {}, "no column 'images'"),
        ({"image": "a.png", "images": ["b.png"]}, {"multimodal_keys": {}}, "both 'images' and 'image'"),
        ({"input": "a", "image": "gone.png"}, {"multimodal_keys": {}}, "there is no file"),
        ({"input": asking({"type": "image"}, {"type": "image"}), "images": "a.png"}, {}, "2 image part.* has 1"),
        ({"input": asking({"type": "image", "index": 1}), "images": "a.png"}, {}, "name each file once"),
        ({"input": asking({"image": "a.png"}), "images": "b.png"}, {}, "0 image part.* has 1"),
        ({"images": "https://me:pw@example.invalid/a.png?key=k"}, {}, "https://example.invalid/a.png is a URL"),
        ({"images": "a.png"}, {"apply_chat_template": False}, "Set apply_chat_template"),
        ({"images": "a.png"}, {"apply_chat_template_kwargs": {"chat_template": TEXT_TEMPLATE}}, "--chat-template"),
        ({"input": "<|image_pad|>"}, {}, "leave the model's own token out"),
        ({"input": "<video>", "v": "a.wav"}, {"multimodal_keys": {"video": "v"}}, "it has no video stream"),
    ],
)
def test_media_mistakes_name_their_row(row, settings, message):
    Path("data/cut.png").write_bytes(content("a")[:200])
    write_media(Path("data"), "audio").rename("data/a.wav")
    with pytest.raises(InputError, match=f"^data/rows.jsonl, line 2: .*{message}"):
        load([{"input": "fine"}, {"input": "<image>"} | row], **settings)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        (None, {"multimodal_keys": KEYS}, "multimodal_keys has image files, but the model takes only text"),
        (None, {"prompt_data": "builtin:pictures"}, "builtin:pictures has image files"),
        (None, {"processor_kwargs": {"fps": 1}}, "processor_kwargs is for"),
        ("qwen3_vl", {"multimodal_keys": {"audio": "a"}}, "has audio files"),
    ],
)
def test_media_need_a_model_that_takes_them(family, settings, message):
    with pytest.raises(InputError, match=message):
        load([{"input": "hi"}], family, **settings)


def test_media_are_decoded_when_drawn_and_must_not_change(monkeypatch):
    monkeypatch.setattr(encoder, "_CACHE_BYTES", 0)
    rows = [{"input": "<image>", "images": f"{name}.png"} for name in "ab"]
    data = load(rows, eval_prompt_data={"heldout": "data/rows.jsonl"})
    decoded, process = [], encoder.MediaEncoder._process
    monkeypatch.setattr(encoder.MediaEncoder, "_process", lambda *given: decoded.append(given) or process(*given))
    assert (len(list(data.prompts())), len(decoded)) == (4, 0)
    assert data.evals["heldout"][1].media[0].file == content("b")
    assert len(decoded) == 1
    write_image(Path("data/a.png"), seed=2)
    with pytest.raises(InputError, match="line 1: a media file of this row has changed"):
        data.train.draw(0)


def test_media_content_is_in_the_fingerprint_and_its_place_is_not():
    def fingerprint(name):
        return load([{"input": "<image>", "images": name}]).train.fingerprint

    shutil.copy("data/a.png", "data/copy.png")
    assert fingerprint("a.png") == fingerprint("copy.png") != fingerprint("b.png")


@pytest.mark.parametrize("file", ["data/rows.jsonl", "data/rows.parquet"])
def test_tools_of_the_run_and_of_the_row_reach_the_template(file):
    rows = [{"input": "a", "tools": [LOOK, ADD]}, {"input": "b", "tools": None}]
    template = {"apply_chat_template_kwargs": {"chat_template": TOOL_TEMPLATE}}
    first, second = load(rows, None, file=file, tools=[ADD], tool_key="tools", **template).prompts()
    assert (first.text, second.text) == ("[add][look]a", "[add]b")
    assert (first.tools, first.messages) == ((ADD, LOOK), ({"role": "user", "content": "a"},))
    [prompt] = load([{"input": "a", "tools": json.dumps([LOOK])}], None, tool_key="tools", **template).prompts()
    assert (prompt.text, prompt.tools) == ("[look]a", (LOOK,))


@pytest.mark.parametrize(
    ("tools", "settings", "message"),
    [
        ([ADD], {"apply_chat_template": False}, "Set apply_chat_template"),
        (ADD, {}, "must be a list"),
        ([{"description": "adds"}], {}, "tool 1 of 'tools'"),
        ("[{", {}, "is broken"),
    ],
)
def test_tools_mistakes_name_their_row(tools, settings, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        load([{"input": "add them", "tools": tools}], None, tool_key="tools", **settings)
