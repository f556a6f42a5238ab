"""Losses at awkward moments, with the real roles and controller in one process."""

import asyncio
from functools import partialmethod
from pathlib import Path

import pytest

from relax_core import RunError
from relax_core.embedded.runtime import EmbeddedRuntime
from relax_core.errors import ServiceLostError
from relax_core.health import HealthMonitor
from relax_core.ledger import Ledger
from relax_core.service import Service

from .fakes import FakeModels, Run, group_of
from .test_pipeline import _heartbeats, ahead, lose, trained_ids  # noqa: F401


def names(health):
    return [cause.partition(":")[0] for cause in health.causes]


def kill(run, *victims):
    for name in victims:
        run.services[name].fail(ServiceLostError("it died", (name,)))


def kill_while_sampling(run, victims, when):
    """The request then waits for ever, as one does for weights that only the trainer could send."""

    async def before(request):
        if when(request):
            run.engine.before = original
            kill(run, *victims)
            await asyncio.Event().wait()

    original, run.engine.before = run.engine.before, before


def die_in_starts(service, count):
    factory, deaths = service.factory, iter(range(count))

    def dying():
        if service.started_at and next(deaths, None) is not None:
            raise ServiceLostError("it died as it started", (service.name,))
        return factory()

    service.factory = dying


@pytest.mark.parametrize("when", ["step", "first evaluation"])
def test_recovery_notices_a_lost_trainer_while_it_waits_for_samples(tmp_path, when):
    run = ahead(tmp_path, 1, evals=1, health=(health := HealthMonitor(timeout=30, max_restarts=1)))
    kill_while_sampling(run, ["actor"], lambda request: when != "step" or group_of(request) == 4)
    assert run.train(4).ledger == Ledger(issued=8, trained=8)
    assert (names(health), trained_ids(run)) == (["actor"], list(range(8)))
    assert "eval/heldout" in run.rows[0]


@pytest.mark.parametrize(("method", "restarts"), [("load", 2), ("save", 1)])
def test_recovery_survives_a_loss_while_loading_or_saving(tmp_path, monkeypatch, method, restarts):
    run = ahead(tmp_path, 1, health=(health := HealthMonitor(timeout=30, max_restarts=restarts)))
    run.save_at = (2,)
    if method == "load":
        lose(run, monkeypatch, "actor", "process", [3])
    else:
        monkeypatch.setattr(Path, "mkdir", partialmethod(Path.mkdir, exist_ok=True))  # The step is saved twice.
    lose(run, monkeypatch, "actor", method, [None])
    assert run.train(4).ledger == Ledger(issued=8, trained=8)
    assert (names(health), [state.step for state in run.saved]) == (["actor"] * restarts, [2, 4])


def test_recovery_tries_a_start_again_but_not_for_ever(tmp_path):
    def train(deaths):
        run = Run(tmp_path, health=(health := HealthMonitor(timeout=30, max_restarts=9)))
        kill_while_sampling(run, ["actor"], lambda request: True)
        die_in_starts(run.services["actor"], deaths)
        run.train(1)
        return names(health)

    assert train(2) == ["actor"] * 3
    with pytest.raises(RunError, match="actor was lost in each of 3 starts"):
        train(3)


def test_recovery_counts_services_lost_together_as_one_restart(tmp_path):
    run = ahead(tmp_path, 1, kl_loss_coef=0.1, health=(health := HealthMonitor(timeout=30, max_restarts=1)))
    kill_while_sampling(run, ["rollout", "reference", "advantages", "actor"], lambda request: group_of(request) == 2)
    assert run.train(3).ledger == Ledger(issued=6, trained=6)
    assert sorted(names(health)) == ["actor", "advantages", "reference", "rollout"]


def test_service_blames_the_lost_member_of_a_start_and_not_its_peer():
    class Ranks(EmbeddedRuntime):
        async def start(self, name, factory, placement):
            if name == "actor":
                raise RuntimeError("Connection closed by peer")
            await asyncio.sleep(0.01)
            raise ServiceLostError("it died", (name,))

    with pytest.raises(ServiceLostError) as raised:
        asyncio.run(Service("actor", object, Ranks(), [None, None]).start())
    assert raised.value.names == ("actor-1",)


def test_trainer_gives_up_shared_gpus_when_a_loss_cuts_its_turn_short(tmp_path, monkeypatch):
    events = []
    for method in ("sleep", "wake"):
        monkeypatch.setattr(FakeModels, method, lambda _, method=method: events.append(method))
    run = Run(tmp_path, health=HealthMonitor(timeout=30, max_restarts=1), kl_loss_coef=0.1)
    lose(run, monkeypatch, "reference", "process", [1])

    async def before(request):
        assert events[-1] == "sleep"

    run.engine.before = before
    assert run.train(2).ledger.trained == 4
    assert events.count("wake") == 3
