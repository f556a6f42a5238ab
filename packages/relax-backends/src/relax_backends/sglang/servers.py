"""The commands that an engine sends to all of its servers."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from itertools import cycle, islice
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import torch
from torch import Tensor

from relax_backends.model.spec import ModelSpec
from relax_backends.probe import Probe, probe_media
from relax_backends.sglang import messages, shared_bucket
from relax_backends.sglang.api import Endpoint, RefusedError, call, in_background, new_session, run_blocking
from relax_backends.sglang.deployment import Deployment
from relax_backends.sglang.media import media_fields
from relax_backends.sglang.update_group import UpdateGroup
from relax_backends.sglang.watchdog import Watchdog
from relax_backends.sglang.weight_update import Bucket
from relax_core import ServiceLostError, on_device, shown_url, together

_IDLE_POLL_SECONDS = 0.02
_DECODED_TOKENS = 16


class Servers:
    """Apart from `generate` and `abort`, call one method at a time. Each raises ServiceLostError if a server goes."""

    def __init__(self, deployment: Deployment, timeout: float) -> None:
        self.deployment = deployment
        self.watchdog = Watchdog(deployment, timeout)
        self._timeout = timeout
        self._session: aiohttp.ClientSession | None = None
        self._group: UpdateGroup | None = None
        self._shared: torch.device | None = None
        """Where the servers can read this process's buckets. Without such a place, they are sent over `_group`."""
        self.paused = False
        self.weights_id = secrets.token_hex()
        """A random id of the current weights, which is unique even across runs on the same servers."""
        self.released: frozenset[str] = frozenset()

    def start_asleep(self) -> None:
        """Put servers that have just started to sleep. This blocks, since there is no event loop yet."""

        async def fall_asleep(session: aiohttp.ClientSession) -> None:
            self._session = session
            await self.pause()
            await self.set_released(self.deployment.releasable)
            self._session = None

        run_blocking(fall_asleep)

    async def generate(self, body: dict[str, Any], extra_bytes: int = 0) -> Any:
        return await self.watchdog.guard(self._call(self.deployment.url, "/generate", body, extra_bytes))

    async def abort(self, rid: str | None) -> None:
        """Abort one request, or all. A server ignores an id that it does not have, or not yet."""
        await self._call_all("/abort_request", {"rid": rid} if rid else {"abort_all": True})

    async def pause(self) -> None:
        """Return once they are idle with empty caches, and take no requests, from other clients either."""
        if not self.paused:
            await self._call_all("/pause_generation", {"mode": "abort"})
            self.paused = True
            await self._together(self._flush(server.url) for server in self.deployment.servers)

    async def resume(self) -> None:
        await self.set_released(frozenset())
        if self.paused:
            await self._call_all("/continue_generation", {"torch_empty_cache": False})
            self.paused = False

    async def set_released(self, tags: frozenset[str]) -> None:
        """While paused, release or take back memory until just these parts are released."""
        for path, change in (("resume", self.released - tags), ("release", tags - self.released)):
            if change:  # No tags would mean all of them.
                await self._call_all(f"/{path}_memory_occupation", {"tags": sorted(change)})
        self.released = tags

    async def begin_update(self, device: torch.device, largest_bucket: int) -> None:
        """`device` is that of launched servers."""
        shares = self.deployment.is_local and shared_bucket.can_share(device, largest_bucket)
        self._shared = device if shares else None
        if self._group is None and not shares:
            servers, tp_size = self.deployment.servers, self.deployment.tp_size
            group = UpdateGroup(servers[0].url, 1 + tp_size * len(servers), self._timeout)
            joining = [
                self._call(server.url, "/init_weights_update_group", group.init_request(1 + index * tp_size))
                for index, server in enumerate(servers)
            ]
            await self._together([_collective(group.join), *joining])
            self._group = group
        self.weights_id = secrets.token_hex()
        await self._call_all("/begin_weight_update", {})

    def allocate(self, size: int) -> Tensor:
        """The memory for a bucket of the update that has begun."""
        return shared_bucket.allocate(self._shared, size) if self._shared else torch.empty(size, dtype=torch.uint8)

    async def send(self, bucket: Bucket) -> None:
        common = {"flush_cache": False}  # It has been empty since the pause.
        if self._shared:
            servers, ranks = self.deployment.servers, self.deployment.tp_size
            bodies = [await on_device(shared_bucket.update_request, bucket, each.first_gpu, ranks) for each in servers]
            await self._together(
                self._call(server.url, "/update_weights_from_tensor", body | common)
                for server, body in zip(servers, bodies, strict=True)
            )
            return
        group = self._group
        assert group is not None
        body = {
            "names": [name for name, _ in bucket.tensors],
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket.tensors],
            "shapes": [list(tensor.shape) for _, tensor in bucket.tensors],
            "group_name": group.name,
            "load_format": "flattened_bucket",
        }
        sending = _collective(lambda: group.send(bucket.flat))
        await self._together([sending, self._call_all("/update_weights_from_distributed", body | common)])

    async def end_update(self) -> None:
        await self._call_all("/end_weight_update", {})
        # This also hands the buckets' GPU memory back, which a sleep would leave with torch's allocator.
        await self._call_all("/flush_cache", {})
        if self._shared:
            await on_device(shared_bucket.release, self._shared)

    async def confirm(self, probe: Probe, spec: ModelSpec) -> None:
        """Raise RunError unless every server computes what the probe says."""
        await self._together((self._confirm(*pair, probe, spec) for pair in self._pairs()), fatal=False)

    async def detach(self) -> None:
        """Leave attached servers as they were found, except for their weights."""
        await self.resume()
        if self._group:
            await self._call_all("/destroy_weights_update_group", {"group_name": self._group.name})

    async def close(self) -> None:
        failed = self.watchdog.loss is not None
        self.watchdog.close()
        # Drop the group on another thread, because gloo's destructor waits for open transfers.
        groups, self._group = [self._group], None
        in_background(groups.clear)
        if self._session:
            await self._session.close()
        await asyncio.to_thread(self.deployment.stop, keep_logs=failed)

    def _pairs(self) -> list[tuple[Endpoint, Endpoint | None]]:
        """Servers that take prompts, each with a decode server if it needs one, so that all of them appear."""
        prefills = [server for server in self.deployment.servers if server.kind != "decode"]
        decoders = [server for server in self.deployment.servers if server.kind == "decode"]
        return list(islice(zip(cycle(prefills), cycle(decoders or [None])), max(len(prefills), len(decoders))))

    async def _confirm(self, prefill: Endpoint, decoder: Endpoint | None, probe: Probe, spec: ModelSpec) -> None:
        prefix, media = probe_media(spec)
        body = messages.scoring(whole := prefix + probe.tokens) | media_fields(spec, whole, media, self.weights_id)
        found = messages.scores(await self._ask(prefill, decoder, body))[len(prefix) :]
        probe.confirm(found, spec, f"SGLang's server at {shown_url(prefill.url)}")
        if decoder:
            # A decode server scores no prompts. What it generates is scored by the server that was just confirmed.
            count = min(_DECODED_TOKENS, spec.context_length - len(probe.tokens) - 1)
            body = messages.scoring(probe.tokens, count)
            tokens, found = map(list, zip(*messages.sampled(await self._ask(prefill, decoder, body, 1)), strict=True))
            expected = messages.scores(await self._ask(prefill, decoder, messages.scoring(probe.tokens + tokens)))
            Probe(tokens, expected[-count:]).confirm(found, spec, f"SGLang's server at {shown_url(decoder.url)}")

    async def _ask(self, prefill: Endpoint, decoder: Endpoint | None, body: dict[str, Any], which: int = 0) -> Any:
        """Bypass the router, which would choose other servers. `which` picks the prefill or the decode reply."""
        if decoder is None:
            return await self._call(prefill.url, "/generate", body)
        bootstrap = {"bootstrap_host": urlsplit(prefill.url).hostname, "bootstrap_port": prefill.bootstrap_port}
        body = body | bootstrap | {"bootstrap_room": secrets.randbits(62)}
        return (await together(self._call(server.url, "/generate", body) for server in (prefill, decoder)))[which]

    async def _flush(self, url: str) -> None:
        # This succeeds only once the scheduler is idle. A release of memory any sooner would crash it.
        with suppress(TimeoutError):
            async with asyncio.timeout(self._timeout):
                while True:
                    with suppress(RefusedError):
                        await self._call(url, "/flush_cache", {})
                        return
                    await asyncio.sleep(_IDLE_POLL_SECONDS)
        raise ServiceLostError(
            f"SGLang at {shown_url(url)} is still busy {self._timeout:g} s after its requests were aborted."
        )

    async def _call_all(self, path: str, body: dict[str, Any]) -> None:
        await self._together(self._call(server.url, path, body) for server in self.deployment.servers)

    async def _together(self, calls: Iterable[Awaitable[Any]], *, fatal: bool = True) -> None:
        """A server that refuses a command is in an unknown state, so it counts as lost if `fatal`."""
        try:
            await self.watchdog.guard(together(calls))
        except RefusedError as error:
            if not fatal:
                raise
            self.watchdog.declare(str(error))
            raise ServiceLostError(str(error)) from error

    async def _call(self, url: str, path: str, body: dict[str, Any], extra_bytes: int = 0) -> Any:
        self._session = self._session or new_session()
        return await call(self._session, url, path, body, extra_bytes=extra_bytes)


async def _collective(work: Callable[[], None]) -> None:
    try:
        await asyncio.wrap_future(in_background(work))
    except RuntimeError as error:
        raise ServiceLostError(f"The group that sends weights to SGLang broke ({error}).") from error
