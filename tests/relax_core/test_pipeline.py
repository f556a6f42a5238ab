"""Sampling ahead, partial rollouts and recovery, with the real roles and controller in one process."""

import asyncio
from collections import defaultdict

import pytest
import torch

from relax_core import Generation, RunError, Status
from relax_core.errors import ServiceLostError
from relax_core.health import HealthMonitor
from relax_core.ledger import Ledger
from relax_core.pipeline import Pacing
from relax_core.roles.actor import Actor
from relax_core.roles.advantages import Advantages
from relax_core.roles.log_probs import ActorFwd, Reference
from relax_core.roles.rollout import Rollout

from .fakes import FakeEngine, Run, group_of

ROLES = {"rollout": Rollout, "reference": Reference, "advantages": Advantages, "actor_fwd": ActorFwd, "actor": Actor}
EVERY_ROLE = {"kl_loss_coef": 0.1, "global_batch_size": 4, "n_samples_per_prompt": 4}


def zeros_sampled(sample):
    return (sample.tokens == 0).sum()


def ahead(folder, staleness, bus_timeout=None, **settings):
    streamed = frozenset({"reference", "advantages"})
    pacing = Pacing(takes_turns=False, lookahead=staleness, streamed=streamed, bus_timeout=bus_timeout)
    return Run(folder, reward=zeros_sampled, pacing=pacing, max_staleness=staleness, **settings)


def trained_ids(*runs):
    return [group.id for step in {k: v for run in runs for k, v in run.groups.items()}.values() for group in step]


@pytest.fixture(autouse=True)
def _heartbeats(monkeypatch):
    async def heartbeat(self):
        return {}

    for role in ROLES.values():
        monkeypatch.setattr(role, "heartbeat", heartbeat, raising=False)


@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_pipeline_samples_ahead_up_to_the_limit_and_no_further(tmp_path, staleness):
    run = ahead(tmp_path, staleness)
    assert run.train(8).ledger == Ledger(issued=16, trained=16)
    lags = [step - 1 - s.versions[-1] for step, groups in run.groups.items() for g in groups for s in g.samples]
    assert max(lags) == max(row["train/staleness"] for row in run.rows.values()) == staleness
    assert trained_ids(run) == list(range(16))


def test_pipeline_at_staleness_0_equals_taking_turns(tmp_path):
    (tmp_path / "turns").mkdir()
    streamed, turns = ahead(tmp_path, 0, **EVERY_ROLE), Run(tmp_path / "turns", reward=zeros_sampled, **EVERY_ROLE)
    assert streamed.train(4) == turns.train(4)
    assert torch.equal(streamed.trainer.logits, turns.trainer.logits)


def test_pipeline_resume_issues_again_what_later_steps_had_in_hand(tmp_path):
    settings = {"group_filter": lambda s: None if s[0].group_id % 3 else "dull", "over_sampling_batch_size": 2}
    first, second = ahead(tmp_path, 2, **settings), ahead(tmp_path, 2, **settings)
    first.record = lambda step, *rest: (Run.record(first, step, *rest), setattr(first, "stop", True))
    stopped = first.train(9)
    assert stopped.step == 1
    assert stopped.ledger.waiting
    ledger = second.train(9, resume=stopped).ledger
    settled = sorted(set(range(ledger.issued)) - set(ledger.waiting))
    assert sorted(trained_ids(first, second)) == [number for number in settled if number % 3]
    assert ledger.trained + ledger.filtered["dull"] == len(settled)


def test_pipeline_says_when_the_bus_stays_empty(tmp_path):
    run = ahead(tmp_path, 1, bus_timeout=0.05)
    run.engine.before = lambda request: asyncio.Event().wait()
    with pytest.raises(RunError, match=r"no new group for 0.05 s, and holds 0 of step 1.*--bus-timeout"):
        run.train(2)
    assert run.engine.open == 0


class Interruptible(FakeEngine):
    """Group 0 first stalls after 10 tokens. Every response runs to its limit."""

    def __init__(self):
        super().__init__()
        self.aborted = defaultdict(asyncio.Event)

    async def generate(self, request):
        self.requests.append(request)
        count, status = request.sampling.max_new_tokens, Status.TRUNCATED
        if group_of(request) == 0 and not request.resumed:
            await self.aborted[request.id].wait()
            count, status = 10, Status.ABORTED
        text = "a" * (request.resumed + count)
        return Generation(
            tokens=[1] * count, log_probs=[-1] * count, versions=[self.version] * count, text=text, status=status
        )

    async def abort(self, request_id):
        self.aborted[request_id].set()


def test_rollout_partial_limit_16_aborted_at_10_goes_on_for_6(tmp_path, monkeypatch):
    monkeypatch.setattr(f"{Run.__module__}.FakeEngine", Interruptible)
    run = Run(tmp_path, partial_rollout=True, over_sampling_batch_size=4, max_staleness=1, rollout_max_response_len=16)
    assert run.train(2).ledger == Ledger(issued=6, waiting=[4, 5], trained=4)
    assert trained_ids(run) == [1, 2, 0, 3]
    for sample in run.groups[2][0].samples:
        assert sample.versions.tolist() == [-1] + [0] * 10 + [1] * 6
        assert (len(sample.rollout_log_probs), sample.response_length, len(sample.response)) == (17, 16, 16)
    assert sum(group_of(request) == 3 for request in run.engine.requests) == 2, "a finished group was sampled again"


def lose(run, monkeypatch, name, method, when):
    """The role's process dies, once for each entry of `when`, in a call with that first argument."""
    original, when = getattr(ROLES[name], method), list(when)

    async def dying(self, *args):
        if when and (when[0] is None or args[0] == when[0]):
            run.services[name].fail(ServiceLostError(f"it died, {len(when)} to go", (name,)))
            when.pop(0)
            await asyncio.Event().wait()
        return await original(self, *args)

    monkeypatch.setattr(ROLES[name], method, dying)


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize(
    ("name", "method", "when"),
    [
        *((name, "process", 4) for name in ("reference", "advantages", "actor_fwd", "actor")),
        ("rollout", "produce", 4),
        ("rollout", "evaluate_with_samples", 3),
        ("actor", "process", 2),
        ("actor", "publish", 4),
    ],
)
def test_controller_mends_a_lost_role_and_trains_each_prompt_once(
    tmp_path, monkeypatch, staleness, name, method, when
):
    (tmp_path / "unbroken").mkdir()
    unbroken, heard = ahead(tmp_path / "unbroken", 0, **EVERY_ROLE), []
    unbroken.train(6)
    health = HealthMonitor(timeout=30, max_restarts=1, on_unhealthy=lambda *args: heard.append(args))
    run = ahead(tmp_path, staleness, health=health, evals=1, **EVERY_ROLE)
    run.save_at = (2,)
    lose(run, monkeypatch, name, method, [when])
    assert run.train(6, eval_interval=3).ledger == Ledger(issued=12, trained=12)
    assert heard == [(name, "it died, 1 to go")]
    assert trained_ids(run) == list(range(12))
    assert "eval/heldout" in run.rows[3]
    if not staleness:
        assert torch.equal(run.trainer.logits, unbroken.trainer.logits)


def test_health_budget_ends_the_run_with_the_first_cause(tmp_path, monkeypatch):
    run = ahead(tmp_path, 1, health=HealthMonitor(timeout=30, max_restarts=2))
    lose(run, monkeypatch, "advantages", "process", [1, 1, 1])
    with pytest.raises(RunError, match=r"all 2 restarts.*first cause was advantages: it died, 3 to go"):
        run.train(2)


def test_health_replaces_a_frozen_role(tmp_path, monkeypatch):
    instances = []

    def frozen_in_first_life(method):
        async def call(self, *args):
            instances.append(self)
            if self is instances[0]:
                await asyncio.Event().wait()
            return await method(self, *args)

        return call

    for method in ("heartbeat", "process"):
        monkeypatch.setattr(Advantages, method, frozen_in_first_life(getattr(Advantages, method)))
    run = ahead(tmp_path, 0, health=(health := HealthMonitor(timeout=0.5, max_restarts=1)))
    assert run.train(2).ledger.trained == 4
    assert health.causes == ["advantages: no heartbeat for 0.5 s (--heartbeat-timeout)"]


def test_health_does_not_retry_an_ordinary_error(tmp_path):
    run = ahead(tmp_path, 1, health=(health := HealthMonitor(timeout=30, max_restarts=5)))
    run.trainer.step = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run.train(2)
    assert health.causes == []


@pytest.mark.parametrize(
    ("sampler", "staleness", "overtakes"), [("group", 1, True), ("sequential", 1, False), ("group", 0, False)]
)
def test_rollout_lets_a_group_overtake_only_if_it_is_sure_of_its_place(tmp_path, sampler, staleness, overtakes):
    """Of groups 0 to 3 the step takes two, and group 0 is the last to finish."""
    run, early = ahead(tmp_path, staleness, over_sampling_batch_size=4, bus_sampler=sampler), []

    async def before(request):
        if request.id.endswith("/0/0"):
            await asyncio.sleep(0.05)
            early.append(await run.bus.count(1))

    run.engine.before = before
    assert run.train(1).ledger == Ledger(issued=4, waiting=[2, 3], trained=2)
    assert (trained_ids(run), early) == ([0, 1], [int(overtakes)])


def test_rollout_filters_in_issue_order_and_ignores_groups_that_it_does_not_reach(tmp_path):
    filtered = []
    run = Run(tmp_path, over_sampling_batch_size=4, group_filter=lambda samples: filtered.append(samples[0].group_id))

    async def before(request):
        if group_of(request) == 3:
            raise RunError("a surplus group failed")
        await asyncio.sleep(0.02 * (group_of(request) == 0))

    run.engine.before = before
    assert run.train(1).ledger.trained == 2
    assert filtered == [0, 1]
