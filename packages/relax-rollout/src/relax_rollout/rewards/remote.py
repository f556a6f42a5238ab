"""Rewards from an HTTP server."""

import asyncio
import json
import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from relax_core import InputError, Prompt, Sample, is_http_url, shown_url, without_secrets_of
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
_jitter = random.Random()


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

        asked_to_wait = 0.0
        for attempt in range(_TRIES):
            if attempt:
                # Of random length, so that requests that were turned away together do not come back together.
                pause = min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
                await asyncio.sleep(asked_to_wait + pause)
                asked_to_wait = 0
            try:
                async with client.stream("POST", self._url, content=body, headers=_HEADERS) as reply:
                    text = await _text_within_limit(reply)
            except httpx.TransportError as error:
                setbacks.append(f"{type(error).__name__} {self._quoted(str(error))}".strip())
                continue
            if text is None:
                most = limits.MAX_REWARD_REPLY_BYTES // limits.MIB
                return Failure("remote", f"the reply of {self._name} is larger than the limit of {most} MiB")
            if reply.is_success:
                return self._read(text)
            setbacks.append(f"HTTP {reply.status_code} {self._quoted(text)}".strip())
            if (seconds := reply.headers.get("Retry-After", "")).isdecimal():
                asked_to_wait = min(float(seconds), self._config.reward_timeout)
            if not reply.is_server_error and reply.status_code not in _BUSY_STATUSES:
                return Failure("remote", f"{self._name} answered {setbacks[-1]}")
        return Failure("remote", f"{self._name} failed {_TRIES} times, last with {setbacks[-1]}")

    def _read(self, text: str) -> Outcome:
        try:
            outcome = read_result(json.loads(text), self._name, self._config.reward_key)
        except (ValueError, RecursionError):
            return Failure("invalid", f"{self._name} returned {self._quoted(text)[:80]!r}, not JSON")
        if isinstance(outcome, Failure):
            return replace(outcome, detail=without_secrets_of(self._url, outcome.detail))
        return outcome

    def _quoted(self, text: str) -> str:
        """The start of what the server or httpx said. Either may repeat the request, and errors are saved."""
        return " ".join(without_secrets_of(self._url, text[:10_000])[:200].split())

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

    logging.getLogger("httpx").addFilter(_hide_secrets)
    pool = httpx.Limits(max_connections=connections, max_keepalive_connections=connections)
    return httpx.AsyncClient(timeout=None, limits=pool)


def _hide_secrets(record: logging.LogRecord) -> bool:
    """httpx logs the whole URL of each request, which a program that logs at INFO would keep."""
    import httpx

    if isinstance(record.args, tuple):
        record.args = tuple(shown_url(str(each)) if isinstance(each, httpx.URL) else each for each in record.args)
    return True


def _host(url: str) -> str:
    """The host and port alone, since errors are saved and the rest of a URL may hold a secret."""
    if not is_http_url(url):
        raise InputError("--rm-url is not a URL. Write http://HOST:PORT/PATH or https://HOST/PATH.")
    return urlsplit(url).netloc.rpartition("@")[2]
