import sys

import pytest

from end_to_end.jobs import Job


@pytest.fixture
def job(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # Importing a user's file adds its folder.
    return Job(tiny_model(), capsys)
