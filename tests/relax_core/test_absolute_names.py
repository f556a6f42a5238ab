import sys

import pytest

from relax_core.plugins import absolute_function, import_function


@pytest.fixture(autouse=True)
def clean_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("files", "name"),
    [
        (["own_reward.py"], "own_reward.py:score"),
        (["own_reward.py"], "own_reward.score"),
        (["own_reward.py"], "own_reward:score"),
        (["own_code/__init__.py", "own_code/reward.py"], "own_code.reward.score"),
        (["own_code/reward.py"], "own_code.reward.score"),
    ],
)
def test_absolute_function_is_the_same_code_from_a_folder_with_its_own(tmp_path, monkeypatch, files, name):
    for folder in ("first.v1", "second"):
        for file in files:
            (tmp_path / folder / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / file).write_text(f"def score():\n    return {folder!r}\n")
    monkeypatch.chdir(tmp_path / "first.v1")
    stored = absolute_function(name)
    monkeypatch.chdir(tmp_path / "second")
    sys.path.insert(0, str(tmp_path / "second"))
    assert (import_function(stored)(), absolute_function(stored)) == ("first.v1", stored)


@pytest.mark.parametrize("name", ["json.loads", "hermes"])
def test_absolute_function_leaves_installed_code_alone(tmp_path, monkeypatch, name):
    for file in ("json.py", "hermes.py"):
        (tmp_path / file).touch()
    monkeypatch.chdir(tmp_path)
    assert absolute_function(name) == name
