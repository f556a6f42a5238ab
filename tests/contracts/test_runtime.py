"""What every `Runtime` does. To add one, have the `runtime` fixture return it with no role running.

Roles may live in other processes, so the tests watch them only through calls and files.
"""

import asyncio
import os
import signal
import threading
from collections import defaultdict
from functools import partial

import psutil
import pytest

from relax_core import InputError
from relax_core.device import on_device
from relax_core.embedded.runtime import EmbeddedRuntime
from relax_core.errors import RewardError, ServiceLostError
from relax_core.ledger import Ledger
from relax_core.seams.runtime import Placement

RAY = pytest.param("ray", marks=pytest.mark.ray)
in_other_processes = pytest.mark.parametrize("runtime", [RAY], indirect=True)


@pytest.fixture(params=["embedded", RAY])
def runtime(request):
    if request.param == "embedded":
        return EmbeddedRuntime()
    request.getfixturevalue("cluster")
    from relax_core.cluster.runtime import RayRuntime

    return RayRuntime(start_timeout=240)


@pytest.fixture
def run(runtime):
    async def with_runtime(scenario):
        try:
            async with asyncio.timeout(480):
                await scenario(runtime)
        finally:
            await asyncio.gather(runtime.stop("a"), runtime.stop("b"))

    return lambda scenario: asyncio.run(with_runtime(scenario))


class RowError(ValueError):
    """Plain pickling cannot rebuild it."""

    def __init__(self, file, row):
        super().__init__(f"{file}, row {row}")
        self.row = row


class Tally:
    def __init__(self, total=0):
        self.total = total
        self.events = defaultdict(asyncio.Event)

    async def add(self, amount):
        self.total += amount
        return self.total

    async def echo(self, *values):
        return values

    async def fail(self):
        raise RewardError("the judge is down")

    async def fail_with(self, kind, *args):
        raise kind(*args)

    async def count_and_wait(self, event):
        self.total += 1
        return await self.wait_until(event)

    async def announce(self, event):
        self.events[event].set()

    async def block(self):
        self.events["blocked"].set()
        try:
            await asyncio.Event().wait()
        finally:
            self.events["cancelled"].set()

    async def wait_until(self, event):
        return await self.events[event].wait()


class Closing:
    def __init__(self, file):
        self.file = file

    async def close(self):
        with self.file.open("a") as log:
            log.write("closed;")


class Stuck(Tally):
    """Like a rank in a collective whose peer is gone."""

    async def close(self):
        await on_device(threading.Event().wait)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def unbuildable():
    raise InputError("no such model")


def test_runtime_keeps_each_role_and_its_state(run):
    async def scenario(runtime):
        await runtime.start("a", Tally, Placement())
        await runtime.start("b", partial(Tally, 100), Placement())
        assert [await runtime.call(name, "add", 2) for name in "aba"] == [2, 102, 4]

    run(scenario)


def test_runtime_carries_the_values_that_roles_exchange(run, tmp_path):
    async def scenario(runtime):
        values = (Ledger(issued=3, waiting=[1, 2]), {"train/loss": 0.5}, tmp_path, None)
        await runtime.start("a", Tally, Placement())
        assert await runtime.call("a", "echo", *values) == values

    run(scenario)


def test_runtime_raises_a_roles_error_and_keeps_the_role(run):
    async def scenario(runtime):
        await runtime.start("a", partial(Tally, 5), Placement())
        with pytest.raises(RewardError, match="the judge is down"):
            await runtime.call("a", "fail")
        for kind, *args in [(InputError, "bad"), (ServiceLostError, "lost", ("x", "y")), (RowError, "data", 3)]:
            with pytest.raises(kind) as raised:
                await runtime.call("a", "fail_with", kind, *args)
            expected = kind(*args)
            assert (raised.type, str(raised.value), vars(raised.value)) == (kind, str(expected), vars(expected))
        assert await runtime.call("a", "add", 1) == 6

    run(scenario)


def test_runtime_frees_the_name_when_a_factory_fails(run):
    async def scenario(runtime):
        with pytest.raises(InputError, match="no such model"):
            await runtime.start("a", unbuildable, Placement())
        await runtime.start("a", Tally, Placement())
        assert await runtime.call("a", "add", 1) == 1

    run(scenario)


def test_runtime_runs_a_name_once_at_a_time(run):
    async def scenario(runtime):
        start = partial(runtime.start, "a", Tally, Placement())
        results = await asyncio.gather(start(), start(), return_exceptions=True)
        assert sum(isinstance(result, RuntimeError) for result in results) == 1
        await runtime.call("a", "add", 1)
        with pytest.raises(RuntimeError, match="already running"):
            await start()
        assert await runtime.call("a", "add", 1) == 2

    run(scenario)


def test_runtime_stop_closes_a_role_once(run, tmp_path):
    async def scenario(runtime):
        await runtime.start("a", partial(Closing, tmp_path / "log"), Placement())
        for name in ("a", "a", "never started"):
            await runtime.stop(name)
        assert (tmp_path / "log").read_text() == "closed;"

    run(scenario)


def test_runtime_stop_discards_the_role(run):
    async def scenario(runtime):
        await runtime.start("a", partial(Tally, 5), Placement())
        await runtime.stop("a")
        with pytest.raises(RuntimeError, match="not running"):
            await runtime.call("a", "add", 1)
        await runtime.start("a", Tally, Placement())
        assert await runtime.call("a", "add", 1) == 1

    run(scenario)


def test_runtime_overlaps_calls_and_passes_on_cancellation(run):
    async def scenario(runtime):
        await runtime.start("a", Tally, Placement())
        blocked = asyncio.create_task(runtime.call("a", "block"))
        assert await runtime.call("a", "wait_until", "blocked")
        blocked.cancel()
        assert await runtime.call("a", "wait_until", "cancelled")

    run(scenario)


def test_runtime_answers_while_thousands_of_calls_wait(run):
    async def scenario(runtime):
        await runtime.start("a", Tally, Placement())
        calls = [asyncio.create_task(runtime.call("a", "count_and_wait", "released")) for _ in range(2000)]
        while await runtime.call("a", "add", 0) < len(calls):
            await asyncio.sleep(0.05)
        await runtime.call("a", "announce", "released")
        assert all(await asyncio.gather(*calls))

    run(scenario)


@in_other_processes
def test_runtime_reports_a_killed_process_and_can_start_it_again(run):
    async def scenario(runtime):
        await runtime.start("a", partial(Tally, 5), Placement())
        blocked = asyncio.create_task(runtime.call("a", "block"))
        await runtime.call("a", "wait_until", "blocked")
        os.kill(await runtime.pid("a"), signal.SIGKILL)
        async with asyncio.timeout(30):
            for call in (blocked, runtime.call("a", "add", 1), runtime.call("a", "add", 1)):
                with pytest.raises(ServiceLostError) as raised:
                    await call
                assert raised.value.names == ("a",)
            await runtime.stop("a")
        await runtime.start("a", Tally, Placement())
        assert await runtime.call("a", "add", 1) == 1

    run(scenario)


@in_other_processes
def test_runtime_stop_ends_frozen_and_stuck_processes(run):
    async def scenario(runtime):
        await asyncio.gather(runtime.start("a", Tally, Placement()), runtime.start("b", Stuck, Placement()))
        os.kill(await runtime.pid("a"), signal.SIGSTOP)
        unanswered = asyncio.create_task(runtime.call("a", "add", 1))
        async with asyncio.timeout(30):
            pids = [await runtime.pid(name) for name in "ab"]
            await asyncio.gather(runtime.stop("a"), runtime.stop("b"))
            assert all(map(is_gone, pids))
            with pytest.raises(ServiceLostError):
                await unanswered

    run(scenario)
