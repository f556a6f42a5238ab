import pytest

from relax_app.status import _waiting


@pytest.mark.parametrize(
    ("doing", "expected"),
    [
        ({"audit": ["process 7 (9 s)"]}, "The trainer waits for audit."),
        ({"actor": ["reference.score 7 (9 s)"]}, "The trainer waits for reference."),
        ({"rollout": ["produce 7 (1 s)"], "actor": ["advantages.process 7 (1 s)"]}, "which waits for rewards."),
        ({"rollout": ["produce 8 (1 s)"], "actor": ["accumulate 7 (1 s)"]}, "Sampling and training overlap."),
    ],
)
def test_status_names_the_role_that_the_trainer_waits_for(doing, expected):
    services = {name: {"state": "up", "doing": doing.get(name, [])} for name in ("rollout", "audit", "actor")}
    services["engine-0"] = {"state": "up", "doing": [], "requests": 0}
    assert _waiting({"services": services}).endswith(expected)
