import asyncio
import threading

import pytest


def test_stacks_show_equal_threads_once_and_where_each_task_waits():
    stacks = pytest.importorskip("relax_core.cluster.stacks")
    entered, released = threading.Barrier(3), threading.Lock()

    def blocked():
        entered.wait()
        with released:
            pass

    async def inner():
        await asyncio.Event().wait()

    async def outer():
        await inner()

    async def main():
        task = asyncio.create_task(outer())
        while "thread unit (x2):" not in (shown := stacks.own_stacks()) or "inner" not in shown:
            await asyncio.sleep(0.01)
        task.cancel()
        return [line.split()[0] for line in shown.splitlines()]

    with released:
        for name in ("unit_1", "unit_12ab34cd"):
            threading.Thread(target=blocked, name=name).start()
        entered.wait()
        words = asyncio.run(asyncio.wait_for(main(), 20))
    assert words.count("blocked") == 1
    assert words[words.index("outer") + 1] == "inner"
