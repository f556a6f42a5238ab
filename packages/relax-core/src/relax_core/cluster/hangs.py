"""Ends a run that makes no progress, and says who waits for whom, and where."""

import asyncio
import logging
import textwrap
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from relax_core.activity import Activity
from relax_core.cluster.runtime import RayRuntime
from relax_core.cluster.stacks import Whereabouts, own_stacks
from relax_core.cluster_config import ClusterConfig
from relax_core.errors import RunError, ServiceLostError
from relax_core.health import HealthMonitor
from relax_core.service import cancel_all

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_NAMES_SHOWN = 6


@dataclass
class HangWatch:
    """Other time-outs may end a hang first, and unwind it. So the stacks are read before the shortest, and kept."""

    config: ClusterConfig
    runtime: RayRuntime
    health: HealthMonitor
    activity: Activity
    _report: str | None = None

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        limit = self.config.hang_seconds
        try:
            async with asyncio.timeout(None) as alarm:
                task = asyncio.create_task(self._watch(limit, alarm))
                try:
                    yield
                finally:
                    await cancel_all([task])
        except Exception as error:
            self._show_report()
            if not (isinstance(error, TimeoutError) and alarm.expired()):
                raise
            raise _hung(limit) from None

    async def explain_loss(self, error: ServiceLostError) -> None:
        """Show where the lost processes are, if they are still there."""
        self._show_report()
        if found := await self.runtime.whereabouts(error.names):
            logger.warning("%s", _stacks(found))
        for name in (name for name, each in found.items() if each.is_frozen):
            await self.runtime.give_up(name)

    async def _watch(self, limit: float, alarm: asyncio.Timeout) -> None:
        config = self.config
        early = min(config.sync_timeout, config.bus_timeout, config.service_start_timeout) / 2
        # Ticks, not the clock: a driver that was suspended has not seen the others stand still.
        progress, quiet = self.activity.progress, 0.0
        while quiet < limit:
            await asyncio.sleep(_TICK_SECONDS)
            quiet += _TICK_SECONDS
            # A start has a time-out of its own.
            if progress != self.activity.progress or not all(service.running for service in self.health.services):
                progress, quiet, self._report = self.activity.progress, 0.0, None
            elif quiet >= limit or (quiet >= early and not self._report):
                self._report = await self._describe(quiet)
        # Cleaning up, such as finishing a save, must not wait for the stuck process again.
        self.health.abort(_hung(limit))
        alarm.reschedule(0)

    async def _describe(self, quiet: float) -> str:
        services, driver = self.health.services, own_stacks()
        calls = [(service, self.activity.doing(service.name)) for service in services]
        found = await self.runtime.whereabouts([name for service in services for name in service.members])
        waits = []
        for service, doing in calls:
            if doing:
                busy = [name for name in service.members if name in found and _is_busy(found[name])]
                waits.append(f"the driver waits for {_listed(busy or [service.name])}: {', '.join(doing)}")
        others = {name: ", ".join(each.waits_for) for name, each in found.items() if each.waits_for}
        waits += [f"{names} waits for {whom}" for whom, names in _grouped(others).items()]
        # Those that are serving a call come last, beside the summary that names them.
        idle_first = dict(sorted(found.items(), key=lambda item: _is_busy(item[1])))
        stacks = _stacks({"the driver": Whereabouts(driver), **idle_first})
        return "\n".join([stacks, f"After {quiet:.0f} s without progress:", *(f"  {wait}" for wait in waits)])

    def _show_report(self) -> None:
        if self._report:
            logger.warning("%s", self._report)
            self._report = None


def _hung(limit: float) -> RunError:
    return RunError(
        f"The run has made no progress for {limit:g} s. The warning above says who waits for whom. Continue with "
        "--load, and raise --hang-timeout if it was only slow."
    )


def _is_busy(process: Whereabouts) -> bool:
    return process.is_frozen or bool(process.serving)


def _stacks(found: Mapping[str, Whereabouts]) -> str:
    """Processes with equal stacks are shown once, so the odd one among hundreds of ranks stands out."""
    texts = {
        name: f"{' (frozen)' * each.is_frozen}:\n{textwrap.indent(each.stacks or 'idle', '  ')}"
        for name, each in found.items()
    }
    return "\n".join(f"Stacks of {names}{text}" for text, names in _grouped(texts).items())


def _grouped(texts: Mapping[str, str]) -> dict[str, str]:
    names: dict[str, list[str]] = {}
    for name, text in texts.items():
        names.setdefault(text, []).append(name)
    return {text: _listed(own) for text, own in names.items()}


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
