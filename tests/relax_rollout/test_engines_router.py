"""The router and served engines, over engines that answer when told to."""

import asyncio
import functools

import pytest

from relax_core import Generation, Request, RunError, SamplingParams, Status
from relax_core.errors import ServiceLostError
from relax_rollout.engines.router import Membership, Router
from relax_rollout.engines.served import ServedEngine

POISON = 666


def run(test):
    @functools.wraps(test)
    def wrapper(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 20))

    return wrapper


async def settle():
    """Nothing here uses threads or timers, so enough turns of the loop bring it to rest."""
    for _ in range(50):
        await asyncio.sleep(0)


class ScriptedEngine:
    def __init__(self):
        self.open, self.awake = {}, True

    @property
    def prompts(self):
        return [request.tokens[0] for request, _ in self.open.values()]

    def finish(self, ids=None, status=Status.COMPLETED):
        for _, result in [self.open[key] for key in (self.open if ids is None else ids)]:
            result.set_result(Generation(tokens=[1], log_probs=[0], versions=[0], text="", status=status))

    async def generate(self, request):
        self.open[request.id] = request, (result := asyncio.Future())
        try:
            return await result
        finally:
            del self.open[request.id]

    async def abort(self, request_id):
        self.finish({request_id} & set(self.open), Status.ABORTED)

    async def update_weights(self, version, tensors): ...

    async def sleep(self):
        self.awake = False

    async def wake(self):
        self.awake = True

    async def close(self): ...


class Cluster:
    def __init__(self):
        self.engines, self.served, self.deaths, self.frozen = {}, {}, {}, set()
        self.router, self.serial = Router(self.call), 0

    async def call(self, name, method, *args):
        if not self.deaths[name].done():
            work = asyncio.ensure_future(
                asyncio.Future() if name in self.frozen else getattr(self.served[name], method)(*args)
            )
            try:
                await asyncio.wait([work, self.deaths[name]], return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    return work.result()
            finally:
                work.cancel()
        raise ServiceLostError(f"{name} died", (name,))

    async def route(self, serving, draining="", lost=""):
        for name in set(serving) - set(self.engines):
            self.engines[name], self.deaths[name] = ScriptedEngine(), asyncio.Future()
            self.served[name] = ServedEngine(self.engines[name])
        self.serial += 1
        await self.router.route(Membership(self.serial, tuple(serving), tuple(draining), tuple(lost)))
        await settle()

    async def kill(self, names):
        for name in names:
            self.deaths[name].set_result(None)
        await settle()


def ask(prompt, index=0, **fields):
    sampling = SamplingParams(max_new_tokens=1)
    return Request(id=f"{prompt}/{index}", tokens=[prompt], sampling=sampling, session=str(prompt), **fields)


async def begin(engine, *requests):
    tasks = [asyncio.create_task(engine.generate(request)) for request in requests]
    await settle()
    return tasks


@run
async def test_served_holds_requests_for_their_version_which_may_go_back():
    served = ServedEngine(engine := ScriptedEngine())
    kept, aborted, cancelled = await begin(served, *(ask(prompt, min_version=2) for prompt in range(3)))
    await served.update_weights(1, [])
    await served.abort("1/0")
    cancelled.cancel()
    assert ((await aborted).status, (await aborted).tokens) == (Status.ABORTED, [])
    await settle()
    assert await served.heartbeat() == {"version": 1, "requests": 1, "finished": 0, "spans": []}
    await served.update_weights(2, [])
    await served.wait_for(2)
    await settle()
    await served.update_weights(0, [])
    (late,) = await begin(served, ask(5, min_version=1))
    assert engine.prompts == [0]
    ((start, middle),) = (await served.heartbeat())["spans"]
    engine.finish()
    await kept
    ((again, end),) = (await served.heartbeat())["spans"]
    assert start <= middle == again <= end
    await served.close()
    assert (await late).status == Status.ABORTED


@run
async def test_served_calls_its_hooks():
    def check():
        raise RunError("sync is broken")

    async def on_close():
        closed.append(True)

    served, closed = ServedEngine(ScriptedEngine(), check=check, on_close=on_close), []
    with pytest.raises(RunError, match="broken"):
        await served.heartbeat()
    await served.close()
    assert closed == [True]


@run
async def test_router_waits_for_an_engine_and_ignores_old_news():
    cluster = Cluster()
    (task,) = await begin(cluster.router, ask(1))
    await cluster.route("a")
    await cluster.router.route(Membership(0, lost=("a",)))
    await settle()
    assert cluster.engines["a"].prompts == [1]
    task.cancel()
    await settle()
    assert not cluster.engines["a"].open


@pytest.mark.parametrize("frozen", [False, True])
@run
async def test_router_poison_costs_two_engines_and_no_other_prompt(frozen, caplog):
    cluster, alive, spare, lost = Cluster(), ["a", "b"], list("cdef"), []
    await cluster.route(alive)
    requests = [ask(prompt, index) for prompt in (1, 2, POISON, 3, 4, 5) for index in range(2)]
    tasks = await begin(cluster.router, *requests)
    while not all(task.done() for task in tasks):
        for name in list(alive):
            if POISON in cluster.engines[name].prompts:
                await cluster.kill("" if frozen else name)
                lost.append(name)
                alive[alive.index(name)] = spare.pop()
                await cluster.route(alive, lost=lost)
            else:
                cluster.engines[name].finish()
            await settle()
    for request, task in zip(requests, tasks, strict=True):
        assert task.result().status == (Status.FAILED if request.tokens == [POISON] else Status.COMPLETED)
    resumed = Request(id="later", tokens=[POISON, 7], resumed=1, sampling=requests[0].sampling)
    later = await cluster.router.generate(resumed)
    assert (later.status, later.tokens, len(lost), len(caplog.records)) == (Status.FAILED, [], 2, 1)


@run
async def test_router_does_not_blame_a_prompt_for_an_engine_that_was_dead_already():
    cluster = Cluster()
    await cluster.route("ab")
    (task,) = await begin(cluster.router, ask(1))
    await cluster.kill("ab")
    await cluster.route("abc")
    cluster.engines["c"].finish()
    assert (await task).status == Status.COMPLETED


@run
async def test_router_draining_engine_gets_no_more_and_goes_without_blame():
    cluster = Cluster()
    await cluster.route("a")
    tasks = await begin(cluster.router, ask(1), ask(2))
    await cluster.route("b", draining="a")
    tasks += await begin(cluster.router, ask(1, 1))
    assert (cluster.engines["a"].prompts, cluster.engines["b"].prompts) == ([1, 2], [1])
    await cluster.route("b")
    assert cluster.engines["b"].prompts == [1, 1, 2]


@run
async def test_router_sleep_outlasts_lost_engines_and_reaches_late_ones():
    cluster = Cluster()
    await cluster.route("abc")
    await cluster.kill("b")
    cluster.frozen.add("c")
    sleeping = asyncio.create_task(cluster.router.sleep())
    await settle()
    await cluster.route("ad", lost="bc")
    await sleeping
    assert not any(cluster.engines[name].awake for name in "ad")
    cluster.router = Router(cluster.call)
    await cluster.router.wake()
    await cluster.route("ad")
    assert all(cluster.engines[name].awake for name in "ad")


@run
async def test_router_abort_that_overtakes_its_request_is_sent_again():
    served, overtaken = ServedEngine(ScriptedEngine()), asyncio.Event()

    async def call(_, method, *args):
        if method == "generate":
            await overtaken.wait()
        overtaken.set()
        return await getattr(served, method)(*args)

    await (router := Router(call)).route(Membership(0, ("a",)))
    (task,) = await begin(router, ask(1))
    await router.abort("1/0")
    assert (await task).status == Status.ABORTED


@run
async def test_router_abort_and_close_end_requests_on_a_frozen_engine():
    cluster = Cluster()
    await cluster.route("a")
    cluster.frozen.update("ab")
    first, second = await begin(cluster.router, ask(1), ask(2))
    await cluster.router.abort("1/0")
    await cluster.route("b", lost="a")
    assert (await first).status == Status.ABORTED
    await cluster.router.close()
    assert (await second).status == Status.ABORTED
