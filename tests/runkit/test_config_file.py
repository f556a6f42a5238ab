import pytest

from runkit import Layer, UsageError, read_config

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "values"),
    [
        (b"{}", {}),
        (b"\xef\xbb\xbfLR: 3e-05\r\nEval-Data: {Held-Out: no}\r\n", {"lr": 3e-5, "eval_data": {"Held-Out": "no"}}),
        (b"note: 2025-01-31", {"note": "2025-01-31"}),
        (b"a: &x [1]\nb: *x", {"a": [1], "b": [1]}),
    ],
)
def test_config_file_reads_yaml_1_2(tmp_path, content, values):
    path = tmp_path / "run.yaml"
    path.write_bytes(content)
    assert read_config(path) == Layer(values, str(path))


REFUSED = {
    "line 2: duplicate key lr": b"lr: 1\nlr: 2",
    "line 3: duplicate key A-B, already set on line 1": b"a_b: 1\n\nA-B: 2",
    "line 3: .*duplicate key": b"a:\n  b: 1\n  b: 2",
    "line 2: mapping values": b"a: 1\nb: c: d",
    "line 1: expected `key: value`": b"- a",
    "holds no settings": b"",
    "the file holds no": b"---\n# nothing\n",
    "line 2: not UTF-8": b"a: 1\nb: \xff",
    "line 2: special characters": b"a: 1\nb: \x00",
    "line 1: could not determine a constructor": b"a: !!python/name:os.getcwd",
    "cannot read a value": b"a: !!int x",
    "over 1 MiB": b"#" * (2**20 + 1),
    "nested more than": b"a:\n" + b"- " * 5000,
    r"line \d\d: expands to more than": ALIAS_BOMB.encode(),
    "line 1: expands to more than": b"a: &a [*a]",
}


@pytest.mark.parametrize("message", REFUSED)
def test_config_file_names_the_file_and_line(tmp_path, message):
    path = tmp_path / "run.yaml"
    path.write_bytes(REFUSED[message])
    with pytest.raises(UsageError, match=rf"run\.yaml.*{message}"):
        read_config(path)


def test_config_file_missing_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.yaml: No such file"):
        read_config(tmp_path / "gone.yaml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a:\n\tb: 1\n", "line 2 is indented with a tab"),
        ("a:\xa01\n\nb: 2\n", "line 1 has a no-break space"),
        ("```yaml\na: 1\n```\n", "line 1 is a Markdown fence"),
    ],
)
def test_config_file_names_what_pasting_brought_along(tmp_path, text, cause):
    (tmp_path / "pasted.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match=cause):
        read_config(tmp_path / "pasted.yaml")
