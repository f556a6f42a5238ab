"""Files in, rows out: formats, keys, and the message for each mistake."""

import csv
import json
import time

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from relax_core import InputError
from relax_rollout import DataConfig, Source, limits, load_data
from relax_rollout.data import text_lines

ROWS = [{"input": "Café, 3+4?", "label": "007"}, {"input": 'Say "hi"\nnow\u2028please', "label": "1,000"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'input,label\n"Café, 3+4?",007\n"Say ""hi""\nnow\u2028please","1,000"\n'
TEXTS = {
    ".jsonl": JSONL,
    ".json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    ".csv": CSV,
    ".tsv": 'input\tlabel\nCafé, 3+4?\t007\n"Say ""hi""\nnow\u2028please"\t1,000\n',
}
MIB = 2**20


class ByteTokenizer:
    bos_token_id = None
    chat_template = None

    def __call__(self, texts, **options):
        return {"input_ids": [list(text.encode()) for text in texts]}


def load(prompt_data, **options):
    config = DataConfig(prompt_data=prompt_data if isinstance(prompt_data, list) else str(prompt_data), **options)
    return list(load_data(config, ByteTokenizer(), seed=0, max_prompt_tokens=MIB).prompts())


def as_rows(prompts):
    return [{"input": prompt.text, "label": prompt.label} for prompt in prompts]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        if name.endswith(".parquet") and isinstance(content, list):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
            return path
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: text, id="clean"),
        pytest.param(lambda text: "\ufeff" + text, id="bom"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="crlf"),
        pytest.param(lambda text: text.replace("\n", "\r"), id="cr"),
        pytest.param(lambda text: f"\n{text}\n  \n", id="blank-lines"),
        pytest.param(str.rstrip, id="no-final-newline"),
    ],
)
def test_reading_gives_the_same_rows_however_a_file_was_saved(write, suffix, save):
    assert as_rows(load(write(f"rows{suffix.upper()}", save(TEXTS[suffix])))) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        ' input , label \n"a, b", "1, 2"\n',
        ',input,label\n0,"a, b","1, 2"\n',
        'input,label,,\n"a, b","1, 2",,\n,,,\n',
        'INPUT,Label\n"a, b","1, 2"\n',
        "input;label\na, b;1, 2\n",
        "input\tlabel\na, b\t1, 2\n",
        'input;label;"x, y, z, w"\na, b;1, 2;\n',
        "sep=:\ninput:label\na, b:1, 2\n",
    ],
    ids=["padded", "index", "empty-columns-and-rows", "case", "semicolons", "tabs", "quoted-commas", "sep-line"],
)
def test_reading_accepts_untidy_csv(write, text):
    assert as_rows(load(write("rows.csv", text))) == [{"input": "a, b", "label": "1, 2"}]


def test_reading_uses_the_csv_delimiter(write):
    assert as_rows(load(write("rows.csv", "input;label;b,c,d,e\na;1,5;\n"), csv_delimiter=";")) == [
        {"input": "a", "label": "1,5"}
    ]


@settings(max_examples=50, deadline=None)
@given(st.lists(st.text(' ,;"\n\t\\a0é\u2028\x85'), min_size=1, max_size=4))
def test_reading_returns_what_a_csv_writer_wrote(tmp_path_factory, cells):
    rows = [{"input": f"{cell}?", "label": cell} for cell in cells]
    path = tmp_path_factory.mktemp("csv") / "rows.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["input", "label"], *(row.values() for row in rows)])
    assert as_rows(load(path)) == rows


def test_reading_takes_a_csv_cell_past_the_csv_modules_default_limit(write):
    assert len(load(write("rows.csv", "input\n" + "a" * 200_000))[0].tokens) == 200_000


def test_reading_keeps_labels_as_written(write):
    labels = [7, "007", 2.5, True, ["a", 1], {"x": 1}, 10**30]
    prompts = load(write("rows.jsonl", [{"input": "q", "label": label} for label in labels]))
    assert [repr(prompt.label) for prompt in prompts] == [repr(label) for label in labels]
    assert [prompt.label for prompt in load(write("rows.csv", "input,label\nq,1e3\nq,NA\n"))] == ["1e3", "NA"]


def test_reading_numbers_rows_by_the_line_they_start_on(write):
    assert [prompt.metadata["row"] for prompt in load(write("a.csv", 'input\n"a\nb"\n\nc\n'))] == [2, 5]
    assert [prompt.metadata["row"] for prompt in load(write("a.jsonl", "\n" + JSONL))] == [2, 3]


def test_reading_parquet_spans_batches(write):
    prompts = load(write("rows.parquet", [{"input": f"q{number}", "label": number} for number in range(1, 1501)]))
    assert [(prompt.label, prompt.metadata["row"]) for prompt in prompts] == [(n, n) for n in range(1, 1501)]


def test_reading_a_dataset_folder_picks_the_config_and_split(tmp_path, write, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    for name in ("easy-train", "hard-train", "hard-test"):
        write(f"set/{name}.parquet", [{"input": name, "label": "007"}])
    configs = [
        {"config_name": "easy", "default": True, "data_files": "easy-train.parquet"},
        {
            "config_name": "hard",
            "data_files": [{"split": split, "path": f"hard-{split}.parquet"} for split in ("train", "test")],
        },
    ]
    write("set/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for options, text in {"": "easy-train", ":hard": "hard-train", ":hard@test": "hard-test"}.items():
        [prompt] = load(f"hf:{tmp_path}/set{options}")
        assert (prompt.text, prompt.label, prompt.source) == (text, "007", "set")
    with pytest.raises(InputError, match=r"set:hard@tset: cannot load the dataset.*test"):
        load(f"hf:{tmp_path}/set:hard@tset")
    (tmp_path / "sheet").mkdir()
    write("sheet/train.csv", "input,label\nNA,007\nb,1e3\n")
    assert as_rows(load(f"hf:{tmp_path}/sheet")) == [{"input": "NA", "label": "007"}, {"input": "b", "label": "1e3"}]


def test_reading_a_builtin_task_ignores_the_configured_keys(monkeypatch):
    monkeypatch.setattr("relax_rollout.data.reading.generate_rows", lambda name: [{"input": name, "label": "1"}])
    [prompt] = load("builtin:sums", input_key="question", label_key="answer")
    assert (prompt.text, prompt.label, prompt.source) == ("sums", "1", "sums")


def conversation(*messages):
    return [{"input": list(messages)}]


MISTAKES = [
    ("a.jsnl", JSONL, r"unknown file suffix.*Did you mean '\.jsonl'"),
    ("a.jsonl", "", "no rows"),
    ("a.json", " \n", "no rows"),
    ("a.csv", "input,label\n", "no rows"),
    ("a.parquet", b"not parquet", "not a readable Parquet file"),
    ("a.jsonl", JSONL + '{"input": "a\n', "line 3: broken JSON"),
    ("a.jsonl", "[" * 100_000, "line 1: broken JSON.*nested deeper"),
    ("a.jsonl", '{"input": "a", "input": "b"}', "line 1: .*'input' appears twice"),
    ("a.jsonl", JSONL + "[1]", "line 3: a row must be an object"),
    ("a.json", JSONL, r"line 2: .*must be named \.jsonl"),
    ("a.json", '{"input": ["a"]}', "must hold an array"),
    ("a.json", '[{"input": "a"}, "b"]', "row 2: a row must be an object"),
    ("a.jsonl", JSONL + '{"inptu": "a"}', "line 3: no column 'input'.*Did you mean 'inptu'"),
    ("a.xlsx", b"PK", "Save it as CSV"),
    ("a.csv", "Quiz\n\n" + CSV, "line 3: .*Remove any title"),
    ("a.csv", "# Quiz\n# Monday\n" + CSV, "line 2: .*Line 1 is read as the header"),
    ("a.csv", f"```csv\n{CSV}```", "line 1: this is a code fence"),
    ("a.jsonl", f"```json\n{JSONL}```", "line 1: .*Remove the code fence"),
    ("a.json", "// Quiz\n[]", "line 1: .*no comments"),
    ("a.json", '[{"input": "a"},\n]', "Remove the comma"),
    ("a.jsonl", '{"input": "a",}', "line 1: .*Remove the comma"),
    ("a.jsonl", '{"input": "a", "label": 007}', "line 1: .*007 or 1,000 in quotes"),
    ("a.json", '[{"input": "a", "label": 1,000}]', "007 or 1,000 in quotes"),
    ("a.jsonl", "{'input': 'a'}", "straight double quotes"),
    ("a.jsonl", '{"input": "a", "label": %s}' % ("[" * 64 + "]" * 64), "line 1: the row is nested deeper .* 64"),
    ("a.csv", 'input,metadata\na,"{""a"": %s}"' % ("[" * 400 + "]" * 400), "line 2: the row is nested deeper"),
    ("a.jsonl", [{"input": None}], "line 1: the prompt 'input' .* is null"),
    ("a.jsonl", [{"input": 7}], "is a number"),
    ("a.csv", "input,label\n ,1\n", "line 2: the prompt 'input' is empty"),
    ("a.jsonl", [{"input": "\ud83d"}], "line 1: .*half of a character"),
    ("a.jsonl", '{"input": "a", "label": NaN}', "the label 'label' is nan"),
    ("a.jsonl", conversation(), "is empty"),
    ("a.jsonl", conversation({"role": "system", "content": "a"}), "is empty"),
    ("a.jsonl", conversation("hi"), "message 1 of 'input' must be an object"),
    ("a.jsonl", conversation({"who": "me", "says": "a"}), "has no 'role'. Its keys are: who, says"),
    ("a.jsonl", conversation({"role": "user", "content": None}), "'content' in message 1 .* is null"),
    ("a.jsonl", conversation({"role": "usr", "content": "a"}), "Did you mean 'user'"),
    ("a.jsonl", [{"input": "a", "metadata": [1]}], "'metadata' must be an object"),
    ("a.csv", "input,metadata\na,easy\n", "line 2: the metadata 'metadata' must be an object"),
    ("a.jsonl", [{"input": "a", "metadata": {"rm_type": 1}}], "rm_type' must be text"),
    ("a.jsonl", [{"input": "a", "metadata": {"custom_rm_path": "os.abort"}}], "only the config may set it"),
    ("a.csv", 'input,metadata\na,"{""custom_rm_path"": ""os.abort""}"\n', "only the config may set it"),
    ("a.csv", "input,label\na,1,000\n", "line 2: the row has 3 cells"),
    ("a.csv", "input,label,\na,1,000\n", "line 2: the row has 3 cells"),
    ("a.csv", "input,label\na\n", "line 2: the row has 1 cells"),
    ("a.csv", 'input,label\na,"1\nb,2\n', "line 2: a quote is not closed"),
    ("a.csv", 'input,label\na,"1\nb,"2"\n', "line 2: a quote is not closed"),
    ("a.csv", "input,label,label \na,1,2\n", "line 1: the column 'label' appears twice"),
    ("a.csv", CSV + CSV, "line 5: the header appears again"),
    ("a.tsv", "input;label\na;1\n", "separated by ';'.*Name the file .csv"),
    ("a.csv", "input\ntea\ncafé\n".encode("cp1252"), "line 3: this is not UTF-8"),
    ("a.jsonl", JSONL.encode("utf-16"), "line 1: this is not UTF-8"),
    ("a.csv", "input\na\n".encode("utf-16-le"), "line 1: this is not UTF-8"),
]


@pytest.mark.parametrize(("name", "content", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_reading_names_a_mistake_in_one_line(write, name, content, message):
    path = write(name, content)
    with pytest.raises(InputError, match=message) as raised:
        load(path)
    assert str(raised.value).startswith(str(path))
    assert len(str(raised.value).splitlines()) == 1


def test_reading_suggests_the_file_that_was_meant(write):
    folder = write("train.jsonl", JSONL).parent
    with pytest.raises(InputError, match=r"no such file. Did you mean 'train\.jsonl'"):
        load(folder / "trian.jsonl")
    with pytest.raises(InputError, match="this is a folder"):
        load(folder)


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_reading_refuses_a_row_past_the_size_limit(write, suffix, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", MIB)
    # Fewer characters than the limit, but more bytes, and in the CSV file spread over two lines.
    notes = "é" * (MIB // 4) + "\n" + "é" * (MIB // 4)
    rows = [{"input": "a", "notes": ""}, {"input": "b", "notes": notes}]
    content = {".json": json.dumps(rows, ensure_ascii=False), ".csv": f'input,notes\na,\nb,"{notes}"\n'}
    with pytest.raises(InputError, match=r"(line|row) [23]: the row is larger than the limit of 1 MiB"):
        load(write(f"a{suffix}", content.get(suffix, rows)))


@pytest.mark.parametrize(
    ("name", "opening", "line", "message"),
    [
        ("a.csv", 'input,label\n"a,1\n', "b,2\n", "line 2: the row is larger than the limit of 16 MiB. .*quote"),
        ("a.tsv", 'input\tlabel\na\t1\n"a\t1\n', 'b\t""\n', "line 3: the row is larger than the limit"),
        ("a.csv", "input,label\n", ",\n", "no rows"),
        ("a.jsonl", "", "\n", "no rows"),
        ("a.json", '[{"input": "a},\n', "{},\n", "line 1: broken JSON"),
    ],
)
def test_reading_is_quick_to_refuse_millions_of_short_lines(write, monkeypatch, name, opening, line, message):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 16 * MIB)
    path = write(name, opening + line * (20 * MIB // len(line)))
    start = time.process_time()
    with pytest.raises(InputError, match=message):
        load(path)
    assert time.process_time() - start < 3  # A line at a time takes more than three times as long.


def test_reading_counts_lines_across_blocks(write, monkeypatch):
    monkeypatch.setattr(text_lines, "_BLOCK_CHARACTERS", 5)
    cell = 'a\n\nb, "c"\n' * 4 + "d"
    text = 'input,label\n\n"{0}",1\n,\n\n\n"{0}","x\ny"\n'.format(cell.replace('"', '""'))
    prompts = load(write("a.csv", text))
    assert [(p.text, p.label, p.metadata["row"]) for p in prompts] == [(cell, "1", 3), (cell, "x\ny", 19)]
    with pytest.raises(InputError, match="line 36: this is not UTF-8"):
        load(write("a.csv", text.encode() + b'"a\nb\nc\n\xff\n",1\n'))


def test_reading_refuses_large_parquet_rows_by_the_footer(write, monkeypatch):
    path = write("a.parquet", [{"input": "a" * 2 * MIB}])
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", MIB)
    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", None)
    with pytest.raises(InputError, match="starts at row 1: the row is larger than the limit"):
        load(path)


def test_reading_refuses_a_json_file_or_a_prompt_past_its_limit(write):
    with write("a.json", "[").open("r+") as file:
        file.truncate(limits.MAX_JSON_FILE_BYTES + 1)
    with pytest.raises(InputError, match=r"limit of 1024 MiB for \.json\. Save it as \.jsonl"):
        load(file.name)
    with pytest.raises(InputError, match=r"line 1: the prompt is longer than the limit of 8,000,000 characters"):
        load(write("a.jsonl", [{"input": "a" * 8_000_001}]))


def test_columns_reach_the_metadata_without_bytes_and_with_gaps_filled(write):
    rows = [{"prompt": "a", "topic": "x"}, {"prompt": "b", "level": 1}]
    assert [prompt.metadata["row_columns"] for prompt in load(write("a.jsonl", rows))] == [
        {"prompt": "a", "topic": "x", "level": None},
        {"prompt": "b", "topic": None, "level": 1},
    ]
    [prompt] = load(write("a.parquet", [{"input": "a", "prompt": "b", "photos": [{"bytes": b"x"}]}]))
    assert (prompt.text, prompt.metadata["row_columns"]) == ("a", {"input": "a", "prompt": "b"})


def test_columns_reach_into_objects_unless_a_column_has_the_dotted_name(write):
    nested = {"input": "q", "reward_model": {"ground_truth": 1}}
    path = write("a.jsonl", [nested, nested | {"reward_model.ground_truth": 2}])
    assert [prompt.label for prompt in load(path, label_key="reward_model.ground_truth")] == [1, 2]
    with pytest.raises(InputError, match=r"line 1: .*Did you mean 'reward_model\.ground_truth'"):
        load(path, label_key="reward_model.groundtruth")


def test_columns_warn_of_gaps_in_labels_but_not_of_a_file_without_them(write, caplog):
    assert load(write("none.jsonl", [{"input": "a"}]))[0].label is None
    assert not caplog.text
    load(write("gaps.jsonl", [{"input": "a", "label": 0}, {"input": "b"}, {"input": "c", "label": ""}]))
    assert "missing or empty label: 2. First: line 2, line 3." in caplog.text


def test_columns_warn_of_a_metadata_key_that_no_row_has(write, caplog):
    load(write("a.jsonl", JSONL), metadata_key="extra")
    assert "no row has the column 'extra'" in caplog.text


def test_columns_let_a_rows_reward_win_over_its_sources(write):
    # Parquet gives the second row an rm_type of null.
    rows = [{"q": "a", "metadata": {"rm_type": "f1", "level": 1}}, {"q": "b", "metadata": {"level": 2}}]
    source = Source(path=str(write("a.parquet", rows)), input_key="q", custom_rm_path="mine.score")
    metadata = [prompt.metadata for prompt in load([source])]
    assert [entry.pop("row_columns")["q"] for entry in metadata] == ["a", "b"]
    assert metadata == [
        {"rm_type": "f1", "level": 1, "row": 1},
        {"custom_rm_path": "mine.score", "level": 2, "row": 2},
    ]


def test_config_makes_only_local_paths_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    evals = {"a": "builtin:sums", "b": "hf:owner/name:main@test", "c": "hf:folder:main@test"}
    config = DataConfig(prompt_data=[{"path": "x/train.csv", "weight": 2}], eval_prompt_data=evals)
    paths = config.absolute_paths()
    assert paths == {
        "prompt_data": [{"path": str(tmp_path / "x/train.csv"), "weight": 2, "name": "train"}],
        "eval_prompt_data": evals | {"c": f"hf:{tmp_path}/folder:main@test"},
    }
    for reward, saved in {"mine.py:score": f"{tmp_path}/mine.py:score", "mine.score": "mine.score"}.items():
        [source] = DataConfig(prompt_data=[{"path": "a.csv", "custom_rm_path": reward}]).absolute_paths()[
            "prompt_data"
        ]
        assert source["custom_rm_path"] == saved
    assert DataConfig(**paths).absolute_paths() == paths
    assert DataConfig(prompt_data="a.csv").absolute_paths()["prompt_data"] == str(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_data": [{"path": "a.csv", "weight": 0}]},
        {"prompt_data": [{"path": "a.csv", "rm_type": "math", "custom_rm_path": "mine.score"}]},
        {"apply_chat_template_kwargs": {"tokenize": True}},
        {"csv_delimiter": "||"},
    ],
)
def test_config_refuses_settings_that_cannot_work(options):
    with pytest.raises(ValidationError):
        DataConfig(**options)
