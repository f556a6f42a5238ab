import pytest

from runkit import Checkpoints, UsageError


def save(checkpoints, step, content=b"1234"):
    with checkpoints.writing(step, {"seen": step}) as directory:
        (directory / "actor").mkdir()
        (directory / "actor/weights").write_bytes(content)


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 12)
    return checkpoints


def test_checkpoints_appear_only_when_whole(checkpoints, tmp_path):
    with checkpoints.writing(13, {"seen": [1]}):
        assert Checkpoints(tmp_path).steps() == [12]
    assert checkpoints.read(13) == (tmp_path / "checkpoints/step-000013", {"seen": [1]})


def test_checkpoints_failed_write_changes_nothing(checkpoints, tmp_path):
    with pytest.raises(KeyboardInterrupt), checkpoints.writing(12, {}):
        raise KeyboardInterrupt
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000012"]
    assert checkpoints.read(12)[1] == {"seen": 12}


def test_checkpoints_same_step_is_replaced(checkpoints):
    save(checkpoints, 12, b"new")
    directory, _ = checkpoints.read(12)
    assert (directory / "actor/weights").read_bytes() == b"new"
    assert list(directory.parent.iterdir()) == [directory]


def test_checkpoints_recover_from_a_kill_while_replacing(checkpoints):
    directory, _ = checkpoints.read(12)
    directory.rename(directory.with_name(f".replaced-{directory.name}"))
    checkpoints.clean_up()
    assert checkpoints.steps() == [12]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("actor/weights", "12", "weights is truncated.*2 bytes, but 4"),
        ("actor/weights", None, "weights is missing"),
        ("state.json", '{"form', "state.json is missing, truncated"),
        ("state.json", '{"format_version": 2}', "format 2, newer"),
    ],
)
def test_checkpoints_read_names_the_damage(checkpoints, name, content, message):
    file = checkpoints.read(12)[0] / name
    file.unlink()
    if content:
        file.write_text(content)
    with pytest.raises(UsageError, match=message):
        checkpoints.read(12)


def test_checkpoints_missing_step_lists_the_others(checkpoints):
    with pytest.raises(UsageError, match="step 5; available: 12"):
        checkpoints.read(5)


def test_checkpoints_prune_keeps_newest_and_protected(checkpoints):
    for step in (3, 999_999, 1_000_000):
        save(checkpoints, step)
    checkpoints.prune(1, protect={3})
    assert checkpoints.steps() == [3, 1_000_000]


def test_checkpoints_interrupted_prune_lists_no_half(checkpoints, monkeypatch):
    def interrupted(path):
        (path / "state.json").unlink()
        raise KeyboardInterrupt

    monkeypatch.setattr("shutil.rmtree", interrupted)
    with pytest.raises(KeyboardInterrupt):
        checkpoints.prune(0)
    assert checkpoints.steps() == []
