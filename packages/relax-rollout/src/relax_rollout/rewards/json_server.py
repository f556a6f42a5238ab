"""Post JSON to a reward server or a judge, with retries, and keep the URL's secrets out of errors."""

import asyncio
import json
import logging
import os
import random
import socket
import ssl
import time
from base64 import b64encode
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import certifi
from yarl import URL

from relax_core import InputError, is_http_url, shown_origin, shown_url, without_secrets_of
from relax_rollout import limits
from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.outcome import Failure
from relax_rollout.rewards.time_limit import time_limit

logger = logging.getLogger(__name__)

_ATTEMPTS = 10
_FIRST_BACKOFF, _MAX_BACKOFF = 0.1, 3.0
_CONNECT_SECONDS = 10.0
_NO_CONNECTION = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_BUSY_STATUSES = (408, 429)
_jitter = random.Random()


@dataclass(frozen=True)
class Refusal(Failure):
    """A reply with a status that another attempt would not change."""

    status: int = 0


class _Unreached(str):
    """Why an attempt got no connection."""


class JsonServer:
    """With `bearer`, a login that is only a password is sent as an API key."""

    def __init__(self, url: str, flag: str, config: RewardConfig, *, bearer: bool = False) -> None:
        if not is_http_url(url):
            raise InputError(f"{flag} is not a URL. Write http://HOST:PORT/PATH or https://HOST/PATH.")
        self._url, self._config, self._bearer = url, config, bearer
        # Errors are saved, so they name only the host and port. The rest of a URL may hold a secret.
        self.name = f"the server at {urlsplit(shown_origin(self._url)).netloc}"
        self._proxy = _proxy_for(self._url)
        self._sessions: dict[asyncio.AbstractEventLoop, tuple[AsyncGenerator[object], aiohttp.ClientSession]] = {}

    async def post(self, value: object) -> Any:
        """The JSON reply, or a Failure. All attempts share one timeout."""
        body = json.dumps(value, default=str)  # Parquet labels can be decimals and dates.
        if (loop := asyncio.get_running_loop()) not in self._sessions:
            owner = self._open_session()
            self._sessions[loop] = owner, await anext(owner)
        errors: list[str] = []
        try:
            async with time_limit(self._config.reward_timeout):
                return await self._post(self._sessions[loop][1], body.encode(), errors)
        except TimeoutError:
            if errors and all(isinstance(error, _Unreached) for error in errors):
                return self._unreached(errors[-1])
            last = f" (last try: {errors[-1]})" if errors else ""
            return Failure.timeout(self.name + last, self._config.reward_timeout, ran_too_long=not errors)

    def reach(self) -> Failure | None:
        """Open a connection, to the proxy if there is one, and send nothing."""
        target = URL(shown_origin(self._proxy or self._url))
        try:
            socket.create_connection((target.raw_host, target.port or 0), _CONNECT_SECONDS).close()
        except OSError as error:
            return self._unreached(f"{'its proxy: ' if self._proxy else ''}{error.strerror or error}")
        return None

    async def close(self) -> None:
        if opened := self._sessions.pop(asyncio.get_running_loop(), None):
            await opened[0].aclose()

    async def _open_session(self) -> AsyncGenerator[aiohttp.ClientSession]:
        """A session belongs to one event loop. `asyncio.run` closes this generator, and so the session, at its end."""
        parts = urlsplit(self._url)
        # The size of a compressed reply would be known only once it had filled the memory.
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self._bearer and parts.password and not parts.username:
            headers["Authorization"] = f"Bearer {unquote(parts.password)}"
        elif parts.username or parts.password:  # aiohttp would encode the login as Latin-1, not UTF-8.
            login = unquote(f"{parts.username}:{parts.password or ''}")
            headers["Authorization"] = f"Basic {b64encode(login.encode()).decode()}"
        tls = _tls_context() if parts.scheme == "https" else True
        # A server that cannot be reached must show as an error before time is up, or the sample would be blamed.
        blames_samples = self._config.reward_timeout_score is not None
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=self._config.reward_concurrency, keepalive_timeout=5, ssl=tls),
            headers=headers,
            proxy=self._proxy,
            timeout=aiohttp.ClientTimeout(sock_connect=self._config.reward_timeout / 2 if blames_samples else None),
            cookie_jar=aiohttp.CookieJar(unsafe=True, quote_cookie=False),
            auto_decompress=False,
        ) as session:
            yield session

    async def _post(self, session: aiohttp.ClientSession, body: bytes, errors: list[str]) -> Any:
        url, retry_after = _request_url(self._url), 0.0
        for attempt in range(_ATTEMPTS):
            if attempt:
                # The jitter keeps requests that were rejected together from being retried together.
                backoff = min(_FIRST_BACKOFF * 2 ** (attempt - 1), _MAX_BACKOFF) * _jitter.uniform(0.5, 1)
                await asyncio.sleep(retry_after + backoff)
                retry_after = 0
            try:
                async with session.post(url, data=body, allow_redirects=False) as reply:
                    text = await _text_within_limit(reply)
            except aiohttp.ClientError as error:
                message = str(error).replace(str(url), shown_origin(self._url))
                message = f"{type(error).__name__} {self._excerpt(message)}".strip()
                errors.append(_Unreached(message) if isinstance(error, _NO_CONNECTION) else message)
                continue
            logger.debug("POST %s: HTTP %d", shown_url(self._url), reply.status)
            if text is None:
                return Failure("remote", limits.too_large(f"the reply of {self.name}", limits.MAX_REWARD_REPLY_BYTES))
            if reply.status // 100 == 2:
                return self._read(text)
            errors.append(f"HTTP {reply.status} {self._excerpt(text)}".strip())
            retry_after = min(_seconds_to_wait(reply.headers.get("Retry-After", "")), self._config.reward_timeout)
            if reply.status // 100 != 5 and reply.status not in _BUSY_STATUSES:
                return Refusal("remote", f"{self.name} answered {errors[-1]}", status=reply.status)
        if isinstance(errors[-1], _Unreached):
            return self._unreached(errors[-1])
        return Failure("remote", f"{self.name} failed {_ATTEMPTS} times, last with {errors[-1]}")

    def _unreached(self, reason: str) -> Failure:
        return Failure("remote", f"{self.name} could not be reached ({reason})")

    def _read(self, text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return Failure("invalid", f"{self.name} returned {self._excerpt(text)[:80]!r}, not JSON")

    def _excerpt(self, text: str) -> str:
        """The start of what the server or aiohttp said. Either may quote the URL or the proxy, secrets included."""
        masked = without_secrets_of(self._proxy or "", without_secrets_of(self._url, text[:10_000]))
        return " ".join(masked[:200].split())


async def _text_within_limit(reply: aiohttp.ClientResponse) -> str | None:
    content = bytearray()
    async for chunk in reply.content.iter_any():
        content += chunk
        if len(content) > limits.MAX_REWARD_REPLY_BYTES:
            return None
    return content.decode(errors="replace")


def _seconds_to_wait(retry_after: str) -> float:
    """The header holds a number of seconds or a date."""
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        return max(0.0, mktime_tz(date) - time.time()) if (date := parsedate_tz(retry_after)) else 0.0
    except (ValueError, OverflowError):
        return 0.0


def _request_url(url: str) -> URL:
    """The URL without its login, and with its escapes as written: normalizing them would break a signed URL."""
    parts = urlsplit(url)
    target = quote(f"{parts.path}?{parts.query}", safe="!$%&'()*+,/:;=?@[\\]^|")
    return URL(f"{URL(shown_origin(url)).origin()}{target}", encoded=True)


def _proxy_for(url: str) -> str | None:
    """aiohttp's own `trust_env` would miss ALL_PROXY, and would also send logins from ~/.netrc."""
    parts, proxies = urlsplit(shown_origin(url)), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(parts.netloc) or proxy_bypass(parts.hostname or ""):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _tls_context() -> ssl.SSLContext:
    """Trusts certifi's roots unless the environment names others, since slim containers have none of their own."""
    file, folder = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    if folder and not file:
        return ssl.create_default_context(capath=folder)
    return ssl.create_default_context(cafile=file or certifi.where())
