"""What calls to a service and heartbeats cost the driver: uv run benchmarks/fan_out.py

Ray is real, on this machine, and the members answer at once. No machine of this size holds 1,024 processes, so what
grows with their number is measured on its own: there the relays' replies are made beforehand, and everything that the
driver does with them is real. The ratio is the cost of calling every member directly over that of the relayed call.
"""

import asyncio
import json
import pickle
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from relax_core.activity import Activity
from relax_core.cluster.outcome import Outcome
from relax_core.cluster.runtime import RayRuntime
from relax_core.cluster.session import ray_session
from relax_core.cluster.tree import FAN_OUT, Call
from relax_core.health import HealthMonitor
from relax_core.seams.runtime import Placement
from relax_core.service import Service, together

MEMBERS, RANKS, ENGINES, REPEATS = 3 * FAN_OUT, 512, 512, 100


class Member:
    async def heartbeat(self) -> dict[str, object]:
        return {"version": 1, "requests": 8, "finished": 100, "spans": [(time.time(), time.time())]}


class Answered(RayRuntime):
    async def start(self, *_: object) -> None:
        self.outcome = Outcome.of_value(await Member().heartbeat())

    async def _call_branch(self, call: Call, names: Sequence[str]) -> list[Outcome]:
        return pickle.loads(self._reply(len(names)))

    @cache  # noqa: B019
    def _reply(self, count: int) -> bytes:
        return pickle.dumps([Outcome(bytes(bytearray(self.outcome.payload))) for _ in range(count)])


async def cost(work: str, once: Callable[[], Awaitable[object]]) -> float:
    await once()
    began, computing = time.perf_counter(), time.process_time()
    for _ in range(REPEATS):
        await once()
    wall, own = (1e3 * seconds / REPEATS for seconds in (time.perf_counter() - began, time.process_time() - computing))
    print(f"{work:<64}{wall:>8.2f}{own:>15.2f}", flush=True)
    return own


async def measure(folder: Path) -> float:
    print(f"{'milliseconds':<64}{'elapsed':>8}{'in the driver':>15}")
    runtime = RayRuntime(start_timeout=600)
    await (service := Service("member", Member, runtime, [Placement()] * MEMBERS)).start()
    names = service.members
    await cost(f"a call to {FAN_OUT} members", lambda: runtime.call_all(names[:FAN_OUT], "heartbeat"))
    relayed = await cost(f"a call to {MEMBERS} members, relayed", lambda: service.call_all("heartbeat"))
    direct = await cost("the same, to each directly", lambda: together(runtime.call(n, "heartbeat") for n in names))
    await service.stop()

    answered, activity = Answered(start_timeout=1), Activity(folder / "trace.json")
    ranks = Service("actor", Member, answered, [Placement()] * RANKS)
    services = [ranks, *(Service(f"engine-{index}", Member, answered) for index in range(ENGINES))]
    await together(service.start() for service in services)
    health = HealthMonitor(timeout=120, max_restarts=0, on_report=activity.report)

    async def heartbeats() -> None:
        await health._round(services)
        activity.flush()

    await cost(f"reading the results of {RANKS} ranks", lambda: ranks.call_all("heartbeat"))
    await cost(f"reading and tracing the heartbeats of {RANKS} ranks and {ENGINES} engines", heartbeats)
    return direct / relayed


if __name__ == "__main__":
    with ray_session(None, start_timeout=600), TemporaryDirectory() as temporary:
        print(json.dumps({"ratios": {"fan_out": round(asyncio.run(measure(Path(temporary))), 2)}}))
