import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from runkit import UsageError, config_reference, parse_flags


def parse(schema, line):
    return parse_flags(schema, shlex.split(line), prog="train", description="Trains.")


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("", {}),
        ("--min_reward -1e-3 --steps -1", {"min_reward": -1e-3, "steps": -1}),
        ("--min_reward=none --note none", {"min_reward": None, "note": "none"}),
        ("--note=--use_kl", {"note": "--use_kl"}),
        ("--use-kl --note 007", {"use_kl": True, "note": "007"}),
        ("--use-kl false", {"use_kl": False}),
        ("--use-kl --no_use_kl", {"use_kl": False}),
        ("--bits 1", {"bits": 1}),
        ("--betas -.5 -1e-2 --stop '[END]'", {"betas": [-0.5, -0.01], "stop": ["[END]"]}),
        ("--stop", {"stop": []}),
        ("--eval-data a a.jsonl b b.jsonl", {"eval_data": {"a": "a.jsonl", "b": "b.jsonl"}}),
        ("""--eval-data '{"a": "x"}' --extra '{"k": 2}'""", {"eval_data": {"a": "x"}, "extra": {"k": 2}}),
        ("--reward '[INST]'", {"reward": "[INST]"}),
        ("""--reward '[ {"name": "f1"}]'""", {"reward": [{"name": "f1"}]}),
    ],
)
def test_flags_give_only_the_values_named(schema, line, values):
    assert parse(schema, line).values == values


def test_flags_keep_the_config_file_apart(schema):
    flags = parse(schema, "--config a.yaml")
    assert (flags.config, flags.values) == (Path("a.yaml"), {})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--algo grpo", "unknown flag --algo; did you mean --algorithm"),
        ("-lr 1", "did you mean --lr"),
        ("run.yaml", "did you mean --config run.yaml"),
        ("--lr", "--lr: expected one argument"),
        ("--eval-data a", "--eval-data: expected NAME VALUE pairs"),
        ("--eval-data a x a y", "'a' is given twice"),
        ("--reward '[{name}]'", "--reward: not valid JSON"),
        ("--config a --config b", "more than once"),
    ],
)
def test_flags_explain_mistakes(schema, line, message):
    with pytest.raises(UsageError, match=message):
        parse(schema, line)


def test_flags_help_groups_by_declaring_class(schema, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(schema, "--help")
    optimizer, data = " ".join(capsys.readouterr().out.split()).split("Optimizer:")[1].split("Data and rewards:")
    assert "100% of it" in optimizer
    assert "Choices: grpo, reinforce. (default: grpo)" in optimizer
    assert "--steps N (default: 20)" in data


def test_reference_has_a_table_for_each_group(schema):
    text = config_reference(schema)
    assert [line for line in text.splitlines() if line.startswith("#")] == ["## Optimizer", "## Data and rewards"]
    assert r"| `--lr` | `0.001` | Step size; 100% of it \| after warm-up. |" in text


def test_runkit_imports_nothing_heavy():
    code = "import runkit, sys; print({'torch', 'numpy', 'rich', 'jinja2', 'tensorboardX'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
