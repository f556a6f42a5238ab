"""The manager and its HTTP API, over idle engines in the embedded runtime."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock

import httpx
import pytest

from relax_core import InputError, Request, RunError, SamplingParams
from relax_core.embedded.runtime import EmbeddedRuntime
from relax_core.errors import NoRoomError, ServiceLostError
from relax_core.service import Service
from relax_rollout.engines.api import scaling_api
from relax_rollout.engines.manager import RolloutManager
from relax_rollout.engines.scaling import ScalingConflictError
from relax_rollout.engines.served import ServedEngine


class Driver:
    """Everything around the manager, the health monitor included."""

    def __init__(self):
        self.runtime, self.services, self.watched = EmbeddedRuntime(), {}, set()
        self.version, self.restarts, self.aborted = 0, [], None
        self.membership, self.router_down, self.unbuildable = None, False, set()
        self.failure = RunError("out of memory")

    def make_outside_service(self, name, url):
        return self.make_service(name, has_weights=False)

    def make_service(self, name, *, has_weights=True):
        async def generate(_):
            await asyncio.Future()

        def build():
            if name in self.unbuildable:
                raise self.failure
            return ServedEngine(AsyncMock(generate=generate), has_weights=has_weights)

        self.services[name] = Service(name, build, self.runtime)
        return self.services[name]

    async def announce(self, membership):
        if self.router_down:
            raise ServiceLostError("rollout is down")
        self.membership = membership

    def check_capacity(self, count):
        if count > 4:
            raise InputError("The cluster has 4 GPUs.")

    def watch(self, service):
        self.watched.add(service.name)

    def forget(self, service):
        self.watched.discard(service.name)

    async def count_restart(self, name, error):
        self.restarts.append(name)
        if len(self.restarts) > 2:
            raise RunError(f"budget spent: {error}")

    def abort(self, error):
        self.aborted = error

    @property
    def serving(self):
        return [int(name.removeprefix("engine-")) for name in self.membership.serving] if self.membership else []


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@asynccontextmanager
async def managed(count, **timeouts):
    driver = Driver()
    hooks = {
        name: getattr(driver, name) for name in ("make_service", "make_outside_service", "announce", "check_capacity")
    }
    manager = RolloutManager(count, health=driver, current_version=lambda: driver.version, **hooks, **timeouts)
    try:
        await manager.start()
        await until(lambda: len(driver.serving) == count)
        yield manager, driver
    finally:
        await manager.stop()
    assert not driver.watched
    assert not any(service.running for service in driver.services.values())
    assert driver.aborted is None


def run(test):
    return lambda: asyncio.run(asyncio.wait_for(test(), 20))


async def ended(request):
    await request.done.wait()
    return request.state


@run
async def test_manager_replacement_serves_only_with_current_weights():
    async with managed(2) as (manager, driver):
        driver.version = 5
        driver.services["engine-0"].fail(ServiceLostError("froze"))
        await until(lambda: {"name": "engine-2", "status": "WEIGHT_SYNCING"} in manager.engines())
        assert (driver.serving, driver.membership.lost) == ([1], ("engine-0",))
        assert (driver.watched, driver.restarts) == ({"engine-1", "engine-2"}, ["engine-0"])
        driver.version, driver.router_down = 3, True  # The trainer is restored from a checkpoint.
        await driver.services["engine-2"].call("update_weights", 3, [])
        await until(lambda: manager.engines()[0]["status"] == "ACTIVE")
        driver.router_down = False
        await manager.announce()
        assert driver.serving == [2, 1]


@run
async def test_manager_ends_the_run_when_replacements_keep_failing():
    async with managed(1, sync_timeout=0.1) as (_, driver):
        driver.version, driver.unbuildable = 1, {"engine-1"}
        driver.services["engine-0"].fail(ServiceLostError("died"))
        await until(lambda: driver.aborted)
        assert "engine-2 did not get the weights of version 1" in str(driver.aborted)
        driver.aborted = None


@run
async def test_manager_replaces_nothing_when_the_run_is_aborted():
    async with managed(1) as (_, driver):
        driver.services["engine-0"].fail(RunError("the run is over"))
        await until(lambda: driver.aborted)
        assert (driver.restarts, list(driver.services)) == ([], ["engine-0"])
        driver.aborted = None


@run
async def test_manager_scales_from_1_to_3_to_1_one_request_at_a_time():
    async with managed(1, drain_timeout=0.1) as (manager, driver):
        request = manager.scale("scale_out", 3)
        assert manager.scale("scale_out", 3) is request
        with pytest.raises(ScalingConflictError):
            manager.scale("scale_in", 1)
        assert (await ended(request), driver.serving) == ("ACTIVE", [0, 1, 2])
        assert manager.scale("scale_out", 3).state == manager.scale("scale_in", 4).state == "NOOP"
        with pytest.raises(InputError, match="at least 1"):
            manager.scale("scale_in", 0)
        endless = Request(id="a", tokens=[1], sampling=SamplingParams(max_new_tokens=1))
        busy = asyncio.create_task(driver.runtime.call("engine-2", "generate", endless))
        request = manager.scale("scale_in", 1)
        await until(lambda: driver.membership.draining == ("engine-1", "engine-2"))
        assert (await ended(request), driver.serving, driver.watched) == ("COMPLETED", [0], {"engine-0"})
        assert driver.membership.draining == driver.membership.lost == ()
        busy.cancel()


@run
async def test_manager_rolls_back_a_failed_or_cancelled_scale_out():
    async with managed(1) as (manager, driver):
        driver.version, driver.unbuildable = 1, {"engine-2"}
        assert await ended(failed := manager.scale("scale_out", 3)) == "FAILED"
        assert failed.error == "out of memory"
        manager.cancel(request := manager.scale("scale_out", 2))
        assert await ended(request) == "CANCELLED"
        request = manager.scale("scale_out", 3)
        await until(lambda: request.state == "WEIGHT_SYNCING")
        manager.cancel(request)
        assert await ended(request) == "CANCELLED"
        assert (driver.serving, driver.watched, driver.restarts) == ([0], {"engine-0"}, [])
        assert [name for name, service in driver.services.items() if service.running] == ["engine-0"]
        request = manager.scale("scale_out", 2)
    assert request.state == "CANCELLED"


@run
async def test_manager_scale_in_keeps_the_engine_that_serves():
    async with managed(2) as (manager, driver):
        driver.version = 1
        driver.services["engine-0"].fail(ServiceLostError("died"))
        await until(lambda: "engine-2" in driver.watched)
        assert await ended(manager.scale("scale_in", 1)) == "COMPLETED"
        assert manager.engines() == [{"name": "engine-1", "status": "ACTIVE"}]


@run
async def test_manager_goes_on_with_fewer_engines_while_the_cluster_has_no_room():
    async with managed(2) as (_, driver):
        driver.unbuildable, driver.failure = {f"engine-{index}" for index in range(2, 7)}, NoRoomError("no GPU")
        driver.services["engine-0"].fail(ServiceLostError("its node died"))
        await until(lambda: driver.serving == [7, 1])
        assert driver.restarts == ["engine-0"]


@run
async def test_manager_outside_engine_serves_only_with_weights_and_is_never_replaced():
    async with managed(1, sync_timeout=0.01) as (manager, driver):
        request = manager.scale("scale_out", ("http://a", "http://b"))
        await asyncio.sleep(0.1)
        assert (request.state, driver.serving) == ("WEIGHT_SYNCING", [0])
        for name in request.engines:
            await driver.services[name].call("update_weights", 1, [])
        assert (await ended(request), driver.serving) == ("ACTIVE", [0, 1, 2])
        assert manager.scale("scale_out", ("http://a",)).state == manager.scale("scale_in", 1).state == "NOOP"
        driver.services["engine-1"].fail(ServiceLostError("it vanished"))
        await until(lambda: len(manager.engines()) == 2)
        assert (driver.serving, driver.restarts) == ([0, 2], [])
        assert await ended(manager.scale("scale_in", ("http://a", "http://b"))) == "COMPLETED"
        assert manager.engines() == [{"name": "engine-0", "status": "ACTIVE"}]


@asynccontextmanager
async def client_of(manager, **settings):
    pytest.importorskip("aiohttp")
    async with (
        scaling_api(manager, **settings) as url,
        httpx.AsyncClient(base_url=f"{url}/rollout", trust_env=False) as client,
    ):
        yield client


@run
async def test_api_scales_reports_and_cancels():
    async with managed(1) as (manager, driver), client_of(manager) as client:

        async def scale(direction, count):
            return (await client.post(direction, json={"num_replicas": count})).json()["request_id"]

        await ended(manager.requests.get(out := await scale("scale_out", 2)))
        assert (await client.get(f"scale_out/{out}")).json()["status"] == "ACTIVE"
        assert (await client.get(f"scale_in/{out}")).status_code == 404
        assert (await client.post(f"scale_out/{out}/cancel", json={})).status_code == 409
        driver.version = 1
        out = await scale("scale_out", 3)
        assert (await client.post("scale_in", json={"num_replicas": 1})).status_code == 409
        assert (await client.post(f"scale_out/{out}/cancel", json={})).status_code == 200
        assert await ended(manager.requests.get(out)) == "CANCELLED"
        await ended(manager.requests.get(back := await scale("scale_in", 1)))
        assert (await client.get(f"scale_in/{back}")).json()["status"] == "COMPLETED"
        assert (await client.get("engines")).json() == {"engines": [{"name": "engine-0", "status": "ACTIVE"}]}


@run
async def test_api_takes_urls_and_shows_none_of_their_secrets():
    async with managed(1) as (manager, _), client_of(manager) as client:
        reply = await client.post("scale_out", json={"engine_urls": ["http://me:hidden@a:1/", "http://me:hidden@a:1"]})
        assert reply.json()["engine_urls"] == ["http://a:1"]
        assert [each.get("url") for each in (await client.get("engines")).json()["engines"]] == [None, "http://a:1"]


@run
async def test_api_refuses_bad_requests_with_a_reason():
    as_json = {"Content-Type": "application/json"}
    cases = [(400, {"json": {"num_replicas": count}}) for count in (0, 5, 10**6, 2.5, True, "2")]
    cases += [(400, {"content": body, "headers": as_json}) for body in (b"", b"\xff", b"[" * 1024, b'{"n": 2}')]
    cases += [(400, {"json": {"engine_urls": urls}}) for urls in ([], "http://a", [1], ["a:1"], ["http://a\n"])]
    cases += [(400, {"json": {"engine_urls": ["http://a"], "num_replicas": 2}})]
    cases += [(413, {"json": "x" * 70_000}), (415, {"content": b'{"num_replicas": 2}'})]
    cases += [(403, {"json": {"num_replicas": 2}, "headers": {"Host": "page.invalid"}})]
    async with managed(1) as (manager, _), client_of(manager) as client:
        for status, request in cases:
            response = await client.post("scale_out", **request)
            assert (response.status_code, bool(response.json()["error"])) == (status, True)
        assert (await client.get("nothing")).status_code == 404
        assert len(manager.engines()) == 1


@run
async def test_api_needs_its_token_and_has_one_beyond_loopback():
    async with managed(1) as (manager, _), client_of(manager, token="secret") as client:
        for header, status in [(b"", 401), (b"Bearer s\xe9cret", 401), (b"secret", 401), (b"Bearer secret", 200)]:
            assert (await client.get("engines", headers={b"Authorization": header})).status_code == status
        for host in ("0.0.0.0", ""):
            with pytest.raises(InputError, match="needs a token"):
                await scaling_api(manager, host).__aenter__()
        with pytest.raises(InputError, match="cannot listen"):
            await scaling_api(manager, port=client.base_url.port).__aenter__()
