"""The one thread on which a process does its tensor work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

# Off the event loop, so that rewards and aborts are served meanwhile. A single thread, because each
# thread that runs tensor code gets its own OpenMP team, and the teams would fight over the cores.
_THREAD = ThreadPoolExecutor(max_workers=1, thread_name_prefix="device")


async def on_device(function: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
    return await asyncio.get_running_loop().run_in_executor(_THREAD, function, *args)
