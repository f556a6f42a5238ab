"""What an engine asks of its servers, all together."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from torch import Tensor

from relax_backends.model.spec import ModelSpec
from relax_backends.probe import Probe, opening
from relax_backends.sglang import messages
from relax_backends.sglang.api import Endpoint, RefusedError, call, call_blocking, in_background, new_session
from relax_backends.sglang.deployment import Deployment
from relax_backends.sglang.media import media_fields
from relax_backends.sglang.update_group import UpdateGroup
from relax_backends.sglang.watch import Watch
from relax_core import ServiceLostError, shown_url, together

_IDLE_POLL_SECONDS = 0.02
_DECODED_TOKENS = 16


class Servers:
    """Apart from `generate` and `abort`, call one method at a time. Each raises ServiceLostError if a server goes."""

    def __init__(self, deployment: Deployment, patience: float) -> None:
        self.deployment = deployment
        self.watch = Watch(deployment, patience)
        self._patience = patience
        self._session: aiohttp.ClientSession | None = None
        self._group: UpdateGroup | None = None
        self.paused = False
        self.weights_id = secrets.token_hex()
        """Never the same for two sets of weights, not even in another run on the same servers."""
        self._released: frozenset[str] = frozenset()

    def start_asleep(self) -> None:
        """Blocks. For servers that have just started, before there is an event loop to speak to them on."""
        tags = self.deployment.releasable
        for server in self.deployment.servers:
            for path, body in (
                ("/pause_generation", {"mode": "abort"}),
                (f"/flush_cache?timeout={self._patience}", {}),
                ("/release_memory_occupation", {"tags": sorted(tags)}),
            ):
                call_blocking(server.url, path, dict(body), timeout=self._patience)
        self.paused, self._released = True, tags

    async def generate(self, body: dict[str, Any]) -> Any:
        return await self.watch.guard(self._call(self.deployment.front, "/generate", body))

    async def abort(self, rid: str | None) -> None:
        """Abort one request, or all. A server ignores an id that it does not have, or not yet."""
        await self._tell_all("/abort_request", {"rid": rid} if rid else {"abort_all": True})

    async def pause(self) -> None:
        """Return once they are idle with empty caches, and take no requests, from other clients either."""
        if not self.paused:
            await self._tell_all("/pause_generation", {"mode": "abort"})
            self.paused = True
            await self._together(self._flush(server.url) for server in self.deployment.servers)

    async def resume(self) -> None:
        await self.hold_released(frozenset())
        if self.paused:
            await self._tell_all("/continue_generation", {"torch_empty_cache": False})
            self.paused = False

    async def hold_released(self, tags: frozenset[str]) -> None:
        """While paused, release or take back memory until just these parts are released."""
        for path, change in (("resume", self._released - tags), ("release", tags - self._released)):
            if change:  # No tags would mean all of them.
                await self._tell_all(f"/{path}_memory_occupation", {"tags": sorted(change)})
        self._released = tags

    async def keep(self, tag: str) -> None:
        """Take that part of the memory back, if it is released."""
        await self.hold_released(self._released - {tag})

    async def begin_update(self) -> None:
        if self._group is None:
            servers, each = self.deployment.servers, self.deployment.ranks_each
            group = UpdateGroup(servers[0].url, 1 + each * len(servers), self._patience)
            joining = [
                self._call(server.url, "/init_weights_update_group", group.invitation(1 + index * each))
                for index, server in enumerate(servers)
            ]
            await self._together([_collective(group.join), *joining])
            self._group = group
        self.weights_id = secrets.token_hex()
        await self._tell_all("/begin_weight_update", {})

    async def send(self, bucket: Sequence[tuple[str, Tensor]]) -> None:
        group = self._group
        assert group is not None
        body = {
            "names": [name for name, _ in bucket],
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
            "shapes": [list(tensor.shape) for _, tensor in bucket],
            "group_name": group.name,
            "flush_cache": False,  # It has been empty since the pause.
        }
        sending = _collective(lambda: group.send([tensor for _, tensor in bucket]))
        await self._together([sending, self._tell_all("/update_weights_from_distributed", body)])

    async def end_update(self) -> None:
        await self._tell_all("/end_weight_update", {})
        # This also hands the buckets' GPU memory back, which a sleep would leave with torch's allocator.
        await self._tell_all("/flush_cache", {})

    async def score(self, tokens: Sequence[int]) -> list[float]:
        return messages.scores(await self.watch.guard(self._ask(*self._pairs()[0], messages.scoring(tokens))))

    async def confirm(self, probe: Probe, spec: ModelSpec) -> None:
        """Raise RunError unless every server computes what the probe says."""
        await self._together((self._confirm(*pair, probe, spec) for pair in self._pairs()), fatal=False)

    async def leave(self) -> None:
        """Hand running servers back as they were found, but for their weights."""
        await self.resume()
        if self._group:
            await self._tell_all("/destroy_weights_update_group", {"group_name": self._group.name})

    async def close(self) -> None:
        failed = self.watch.loss is not None
        self.watch.close()
        # Not on the loop: gloo's destructor waits for transfers that are still open.
        groups, self._group = [self._group], None
        in_background(groups.clear)
        if self._session:
            await self._session.close()
        await asyncio.to_thread(self.deployment.stop, keep_logs=failed)

    def _pairs(self) -> list[tuple[Endpoint, Endpoint | None]]:
        """Servers that take prompts, each with a decode server if it needs one, so that all of them appear."""
        readers = [server for server in self.deployment.servers if server.kind != "decode"]
        decoders = [server for server in self.deployment.servers if server.kind == "decode"]
        rounds = range(max(len(readers), len(decoders)))
        return [pair for _, pair in zip(rounds, zip(cycle(readers), cycle(decoders or [None])), strict=False)]

    async def _confirm(self, reader: Endpoint, decoder: Endpoint | None, probe: Probe, spec: ModelSpec) -> None:
        before, media = opening(spec)
        body = messages.scoring(whole := before + probe.tokens) | media_fields(spec, whole, media, self.weights_id)
        found = messages.scores(await self._ask(reader, decoder, body))[len(before) :]
        probe.confirm(found, spec, f"SGLang's server at {shown_url(reader.url)}")
        if decoder:
            # A decode server scores no prompts. What it generates is scored by the server that was just confirmed.
            count = min(_DECODED_TOKENS, spec.context_length - len(probe.tokens) - 1)
            body = messages.scoring(probe.tokens, count)
            tokens, found = map(list, zip(*messages.sampled(await self._ask(reader, decoder, body, 1)), strict=True))
            expected = messages.scores(await self._ask(reader, decoder, messages.scoring(probe.tokens + tokens)))
            Probe(tokens, expected[-count:]).confirm(found, spec, f"SGLang's server at {shown_url(decoder.url)}")

    async def _ask(self, reader: Endpoint, decoder: Endpoint | None, body: dict[str, Any], which: int = 0) -> Any:
        """Past the router, which cannot be told which server to use. Returns the reader's reply or the decoder's."""
        if decoder is None:
            return await self._call(reader.url, "/generate", body)
        meeting = {"bootstrap_host": urlsplit(reader.url).hostname, "bootstrap_port": reader.bootstrap_port}
        body = body | meeting | {"bootstrap_room": secrets.randbits(62)}
        return (await together(self._call(server.url, "/generate", body) for server in (reader, decoder)))[which]

    async def _flush(self, url: str) -> None:
        # This succeeds only once the scheduler is idle. A release of memory any sooner would crash it.
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                while True:
                    with suppress(RefusedError):
                        await self._call(url, "/flush_cache", {})
                        return
                    await asyncio.sleep(_IDLE_POLL_SECONDS)
        raise ServiceLostError(
            f"SGLang at {shown_url(url)} is still busy {self._patience:g} s after its requests were aborted."
        )

    async def _tell_all(self, path: str, body: dict[str, Any]) -> None:
        await self._together(self._call(server.url, path, body) for server in self.deployment.servers)

    async def _together(self, calls: Iterable[Awaitable[Any]], *, fatal: bool = True) -> None:
        """A server that refuses a command is in an unknown state, and as good as lost."""
        try:
            await self.watch.guard(together(calls))
        except RefusedError as error:
            if not fatal:
                raise
            self.watch.declare(str(error))
            raise ServiceLostError(str(error)) from error

    async def _call(self, url: str, path: str, body: dict[str, Any]) -> Any:
        self._session = self._session or new_session()
        return await call(self._session, url, path, body)


async def _collective(work: Callable[[], None]) -> None:
    try:
        await asyncio.wrap_future(in_background(work))
    except RuntimeError as error:
        raise ServiceLostError(f"The group that sends weights to SGLang broke ({error}).") from error
