import sys

import pytest

from end_to_end.jobs import Job


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # Importing a user's file adds its folder.


@pytest.fixture
def job(tiny_model, capsys):
    return Job(tiny_model(), capsys)
