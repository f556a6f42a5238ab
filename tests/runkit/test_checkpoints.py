import shutil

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
        ("actor/weights", "1235", "weights is damaged, as its checksum"),
        ("actor/weights", None, "weights is missing"),
        ("state.json", '{"form', "state.json is missing, truncated"),
        ("state.json", '{"format_version": 3}', "format 3, newer"),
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


def test_checkpoints_refuse_any_changed_digit_or_letter_of_the_state(checkpoints):
    file = checkpoints.read(12)[0] / "state.json"
    text = file.read_text()
    for index in (index for index, character in enumerate(text) if character.isalnum()):
        for other in {"1", "7", "e"} - {text[index]}:
            file.write_text(text[:index] + other + text[index + 1 :])
            with pytest.raises(UsageError, match=r"state\.json"):
                checkpoints.read(12)


@pytest.mark.parametrize("moved", ["", "actor", "actor/weights"], ids=["checkpoint", "directory", "file"])
def test_checkpoints_prune_leaves_linked_files_alone(checkpoints, tmp_path, moved):
    link, elsewhere = checkpoints.read(12)[0] / moved, tmp_path / "other-disk"
    link.rename(elsewhere)
    link.symlink_to(elsewhere)
    before = sorted(tmp_path.glob("other-disk/**/*"))
    assert checkpoints.read(12)[1] == {"seen": 12}
    for step in (13, 14):
        save(checkpoints, step)
        checkpoints.prune(1)
    assert Checkpoints(tmp_path).steps() == [14]
    assert (elsewhere.exists(), sorted(tmp_path.glob("other-disk/**/*"))) == (True, before)


def test_checkpoints_prune_and_replace_only_what_the_run_wrote(checkpoints, tmp_path):
    directory, _ = checkpoints.read(12)
    (note := directory / "actor/note.txt").write_text("mine")
    (tmp_path / "checkpoints/step-000003").mkdir()
    (theirs := tmp_path / "checkpoints/step-000003/state.json").write_text('{"epoch": 3}')
    save(other := Checkpoints(tmp_path / "other"), 5)
    shutil.copytree(other.read(5)[0], tmp_path / "checkpoints/step-000005")

    save(checkpoints, 12, b"new")
    assert note.read_text() == "mine"
    with pytest.raises(UsageError, match="step-000003 was not written by a run"):
        save(checkpoints, 3)
    save(checkpoints, 13)
    checkpoints.prune(1)
    assert checkpoints.steps() == [5, 13]
    assert ([file for file in directory.rglob("*") if file.is_file()], theirs.exists()) == ([note], True)


def test_checkpoints_refuse_a_last_one_on_an_absent_disk(checkpoints, tmp_path):
    save(checkpoints, 13)
    shutil.rmtree(last := checkpoints.read(13)[0])
    last.symlink_to(tmp_path / "unmounted")
    with pytest.raises(UsageError, match=r"step-000013 links to .*unmounted"):
        checkpoints.choose("last", best=None)
    assert checkpoints.choose("12", best=None) == 12
