import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from relax_core import BUILT_IN, InputError, JobConfig, Worker, get_algorithm, register_algorithm
from relax_core.cluster.assembly import _host_factory
from relax_core.plugins import import_function

from .fakes import Run

ROOT = Path(__file__).parents[2]


def snippet(page):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return code


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "rloo.py").write_text(snippet("docs/llm/guides/new-algorithm.md"))
    return str(tmp_path / "rloo.py")


def test_plugins_the_manuals_algorithm_trains(plugin, tmp_path):
    run = Run(tmp_path, advantage_estimator="rloo", plugins=[plugin], n_samples_per_prompt=3)
    run.train(1)
    assert [sample.advantages[-1] for sample in run.groups[1][0].samples] == [-1.5, 0, 1.5]
    assert run.rows[1]["train/weight"] == 1
    assert run.trainer.logits.any()


def test_plugins_register_in_a_fresh_process_that_imports_no_torch(plugin, tmp_path):
    code = (
        "import sys, relax_core, relax_core.controller, relax_core.roles.table, relax_core.roles.rollout\n"
        "print(relax_core.get_algorithm('rloo', sys.argv[1:]).loss.__name__, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, plugin], cwd=tmp_path, text=True)
    assert output.split() == ["capped_reinforce", "False"]


def test_plugins_files_of_one_name_stay_apart_and_load_once(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "math.py").write_text(f"def which(): return '{folder}'")
    first, second, again = (import_function(f"{tmp_path / folder}/math.py:which") for folder in "aba")
    assert (first(), second(), again) == ("a", "b", first)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("statistics.fmeen", "Did you mean 'fmean'"),
        ("broken.py", "names no function"),
        ("missing.py:f", "Cannot import missing.py"),
        ("broken.py:f", "ZeroDivisionError"),
    ],
)
def test_plugins_name_the_mistake_each_time(path, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("broken.py").write_text("def f(): ...\n1 / 0")
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            import_function(path)


def test_registry_suggests_a_name_and_lets_a_users_own_replace_a_built_in():
    with pytest.raises(InputError, match="Did you mean 'grpo'"):
        get_algorithm("grpoo")
    assert JobConfig().has_built_in_algorithm
    register_algorithm("grpo", own := replace(get_algorithm("sapo"), defaults={"eps_clip": 0.7}))
    assert get_algorithm("grpo") is own
    assert (JobConfig().has_built_in_algorithm, JobConfig().eps_clip) == (False, 0.7)


def test_registry_of_a_worker_may_not_fall_back_on_the_built_in_algorithm():
    register_algorithm("rloo", get_algorithm("sapo"))
    open_host = _host_factory(Mock(), JobConfig(advantage_estimator="rloo"), Mock(), Mock(), Mock())
    register_algorithm("rloo", BUILT_IN["rloo"])  # As in a new process.
    with pytest.raises(InputError, match="only in the driver"):
        open_host(Worker(role="actor"))


def test_registry_dapo_turns_on_its_four_parts():
    assert get_algorithm("dapo").defaults == {
        "eps_clip_high": 0.28,
        "dynamic_sampling": True,
        "calculate_per_token_loss": True,
        "overlong_penalty_factor": 1.0,
    }


@pytest.mark.parametrize("needs", [["ref_logprobs"], ["returns"], "values"])
def test_registry_refuses_a_field_that_would_never_be_written(needs):
    with pytest.raises(InputError, match="Give a list of 'ref_log_probs'"):
        register_algorithm("needy", replace(get_algorithm("grpo"), needs=needs))


def test_readme_example_prints_what_it_says(capsys):
    code = snippet("packages/relax-core/README.md")
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", code)
