"""The roles of one process of a run on Ray, built here from a pickled factory."""

import asyncio
import pickle
import threading
from types import SimpleNamespace

import pytest

from relax_core import JobConfig, Worker
from relax_core.embedded.bus import MemoryBus
from relax_core.service import Rank

from .fakes import FakeEngine, FakeModels, FakeScorer, FakeTrainer


class Models(FakeModels):
    def __init__(self, worker):
        super().__init__(SimpleNamespace(trainer=FakeTrainer()))

    def is_sharded(self, role):
        return role == "actor"

    def check(self):
        pass


def open_task(models):
    return SimpleNamespace(rewards=FakeScorer(None), agent=None, connect=lambda runtime: None)


@pytest.fixture
def open_host():
    pytest.importorskip("ray")
    from relax_core.cluster.assembly import _host_factory
    from relax_core.cluster.outcome import dumps

    job = SimpleNamespace(
        steps=1,
        task=SimpleNamespace(factory=lambda config: open_task),
        engine_pool=SimpleNamespace(router=lambda runtime, rank: FakeEngine()),
        unpicklable=threading.Lock(),
    )
    config = JobConfig(resource={"actor": [2, 0], "rollout": [1, 0]}, use_kl_loss=True)
    return pickle.loads(dumps(_host_factory(job, config, MemoryBus(), None, Models)))


def test_host_of_the_rollout_offers_the_router_that_it_samples_from(open_host):
    host = open_host(Worker(role="rollout"))
    asyncio.run(host.sleep())
    assert not host.parts["router"].awake


def test_host_leaves_the_roles_that_are_not_sharded_to_rank_0(open_host):
    first, second = (open_host(Worker(role="actor"), Rank(index, 2, "group")) for index in range(2))
    assert (list(first.parts), list(second.parts)) == (["reference", "advantages", "actor", "bus"], ["actor", "bus"])
    assert asyncio.run(getattr(second, "advantages.process")(1)) == {}
    assert asyncio.run(second.heartbeat()) == {"version": 0}
