import sys
from pathlib import Path
from textwrap import dedent

import pytest


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # Importing a user's file adds its folder.


@pytest.fixture
def user_file():
    """`user_file(source)` writes the user's code, and gives the file's name."""

    def write(source):
        Path("mine.py").write_text(dedent(source))
        return "mine.py"

    return write
