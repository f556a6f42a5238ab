import sys

import pytest

from relax_core.algorithms import registry


@pytest.fixture(autouse=True)
def _own_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_algorithms", dict(registry._algorithms))
    monkeypatch.setattr(sys, "path", list(sys.path))
