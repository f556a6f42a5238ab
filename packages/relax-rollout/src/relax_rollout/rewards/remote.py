"""Rewards from an HTTP server."""

import asyncio
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from relax_core.errors import InputError
from relax_core.sample import Prompt, Sample
from relax_rollout import limits
from relax_rollout.rewards.answers import last_boxed
from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.outcome import Failure, Outcome, read_result

if TYPE_CHECKING:
    import httpx

_TRIES = 10
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 3.0
_BUSY_STATUSES = (408, 429)
# The size of a compressed reply would be known only once it had filled the memory.
_HEADERS = {"Content-Type": "application/json", "Accept-Encoding": "identity"}


class RemoteReward:
    """Posts `{prompt, response, label}` and reads a JSON number or object. All tries share one time limit."""

    grouped = False

    def __init__(self, config: RewardConfig, *, boxed: bool) -> None:
        if not config.rm_url:
            raise InputError("The reward remote_rm needs the server's address. Set --rm-url.")
        self._url = config.rm_url
        self._name = f"the server at {_host(config.rm_url)}"
        self._config = config
        self._boxed = boxed
        self._client: asyncio.Future[httpx.AsyncClient] | None = None

    def check(self, prompt: Prompt) -> None:
        """Only the server knows what it needs."""

    async def __call__(self, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        (sample,) = samples
        response = (last_boxed(sample.response) or "") if self._boxed else sample.response
        # Parquet labels can be decimals and dates.
        body = json.dumps({"prompt": sample.prompt, "response": response, "label": sample.label}, default=str)
        client = await self._connect()
        setbacks: list[str] = []
        try:
            async with asyncio.timeout(self._config.reward_timeout):
                return [await self._post(client, body, setbacks)]
        except TimeoutError:
            last = f" (last try: {setbacks[-1]})" if setbacks else ""
            return Failure.timeout(self._name + last, self._config.reward_timeout)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client is not None and client.get_loop() is asyncio.get_running_loop():
            await (await client).aclose()

    async def _post(self, client: "httpx.AsyncClient", body: str, setbacks: list[str]) -> Outcome:
        import httpx

        for attempt in range(_TRIES):
            if attempt:
                await asyncio.sleep(min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE))
            try:
                async with client.stream("POST", self._url, content=body, headers=_HEADERS) as reply:
                    text = await _text_within_limit(reply)
            except httpx.TransportError as error:
                setbacks.append(f"{type(error).__name__} {error}".strip())
                continue
            if text is None:
                most = limits.MAX_REWARD_REPLY_BYTES // limits.MIB
                return Failure("remote", f"the reply of {self._name} is larger than the limit of {most} MiB")
            if reply.is_success:
                return self._read(text)
            setbacks.append(f"HTTP {reply.status_code} {' '.join(text[:200].split())}".strip())
            if not reply.is_server_error and reply.status_code not in _BUSY_STATUSES:
                return Failure("remote", f"{self._name} answered {setbacks[-1]}")
        return Failure("remote", f"{self._name} failed {_TRIES} times, last with {setbacks[-1]}")

    def _read(self, text: str) -> Outcome:
        try:
            return read_result(json.loads(text), self._name, self._config.reward_key)
        except (ValueError, RecursionError):
            return Failure("invalid", f"{self._name} returned {text[:80]!r}, not JSON")

    async def _connect(self) -> "httpx.AsyncClient":
        # Connections belong to one event loop. Importing httpx and loading certificates would stall that loop.
        loop = asyncio.get_running_loop()
        if self._client is None or self._client.get_loop() is not loop:
            self._client = loop.run_in_executor(None, _new_client, self._config.reward_concurrency)
        return await asyncio.shield(self._client)


async def _text_within_limit(reply: "httpx.Response") -> str | None:
    content = bytearray()
    async for chunk in reply.aiter_raw():
        content += chunk
        if len(content) > limits.MAX_REWARD_REPLY_BYTES:
            return None
    return content.decode(errors="replace")


def _new_client(connections: int) -> "httpx.AsyncClient":
    import httpx

    pool = httpx.Limits(max_connections=connections, max_keepalive_connections=connections)
    return httpx.AsyncClient(timeout=None, limits=pool)


def _host(url: str) -> str:
    """The host and port alone, since errors are saved and the rest of a URL may hold a secret."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            return f"{parts.hostname}:{parts.port}" if parts.port else parts.hostname
    except ValueError:
        pass
    raise InputError("--rm-url is not a URL. Write http://HOST:PORT/PATH or https://HOST/PATH.")
