"""What every `Runtime` does. To add one, list an async context manager that yields it with no role running.

Roles may live in other processes, so the tests watch them only through calls and files.
"""

import asyncio
from contextlib import nullcontext
from functools import partial

import pytest

from relax_core import InputError, Placement
from relax_core.embedded.runtime import EmbeddedRuntime
from relax_core.errors import RewardError
from relax_core.ledger import Ledger

IMPLEMENTATIONS = {"embedded": lambda: nullcontext(EmbeddedRuntime())}


@pytest.fixture(params=IMPLEMENTATIONS)
def run(request):
    async def with_runtime(scenario):
        async with IMPLEMENTATIONS[request.param]() as runtime, asyncio.timeout(120):
            await scenario(runtime)

    return lambda scenario: asyncio.run(with_runtime(scenario))


class Tally:
    def __init__(self, total=0):
        self.total = total
        self.events = {"blocked": asyncio.Event(), "cancelled": asyncio.Event()}

    async def add(self, amount):
        self.total += amount
        return self.total

    async def echo(self, *values):
        return values

    async def fail(self):
        raise RewardError("the judge is down")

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
