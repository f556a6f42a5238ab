"""A distillation teacher on a running SGLang server. It only sends scoring requests, and never changes the server."""

import asyncio
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import numpy as np

from relax_backends.model.spec import ModelSpec
from relax_backends.sglang import messages
from relax_backends.sglang.api import RefusedError, call, run_blocking, server_name
from relax_core import (
    Floats,
    InputError,
    RunError,
    Sample,
    ServiceLostError,
    TopLogProbs,
    is_http_url,
    shown_url,
    together,
)

_RETRY_DELAYS = (0.5, 1.0, 2.0)
_BUSY_STATUSES = (408, 429)
_MAX_CONCURRENCY = 32
_CHECK_SECONDS = 30
_TOP_TOKEN_BYTES = 48
# Tokens that hold part of a multi-byte character all decode alike, so the check also compares an encoded text.
_SAMPLE_TEXT = "The 1234 naïve cafés' sum: x² ≤ 5,\n\n\tdef f():  你好 Привет \N{ROBOT FACE}"


class RemoteTeacher:
    """Implements `LogProbModel`. `timeout` is the seconds that one request may take.

    It raises RunError and never ServiceLostError, because the run cannot restart a server that it does not own.
    """

    def __init__(self, url: str, *, timeout: float, retries: bool = True) -> None:
        if not is_http_url(url):
            raise InputError("The teacher's address is not a URL. Write http://HOST:PORT.")
        parts = urlsplit(url)
        self._url = parts._replace(path=parts.path.rstrip("/").removesuffix("/generate")).geturl()
        self.name = f"The teacher at {shown_url(self._url)}"
        self._timeout = timeout
        self._retry_delays = _RETRY_DELAYS if retries else ()

    def log_probs(self, samples: Sequence[Sample], temperature: float) -> list[Floats]:
        return self.top_log_probs(samples, temperature, 0)[0]

    def top_log_probs(
        self, samples: Sequence[Sample], temperature: float, k: int
    ) -> tuple[list[Floats], list[TopLogProbs]]:
        if temperature != 1:
            raise ValueError("SGLang scores a prompt at temperature 1 only.")
        if any(sample.media for sample in samples):
            raise InputError(f"{self.name} takes only text, and a sample has media. Load the teacher instead.")

        async def score_all(session: aiohttp.ClientSession) -> list[tuple[Floats, TopLogProbs]]:
            semaphore = asyncio.Semaphore(_MAX_CONCURRENCY)
            return await together(self._score(session, semaphore, sample, k) for sample in samples)

        scored = run_blocking(score_all)
        return [log_probs for log_probs, _ in scored], [top for _, top in scored]

    async def _score(
        self, session: aiohttp.ClientSession, semaphore: asyncio.Semaphore, sample: Sample, k: int
    ) -> tuple[Floats, TopLogProbs]:
        log_probs = np.zeros(len(sample.tokens), dtype=np.float32)
        trained = np.flatnonzero(sample.loss_mask)
        if not trained.size:
            return log_probs, TopLogProbs.empty(len(log_probs), k)
        first, end = int(trained[0]), int(trained[-1]) + 1
        tokens = sample.tokens[:end].tolist()
        # The server then computes no logits for the earlier tokens, and can take them from its prefix cache.
        body = messages.scoring(tokens, new_tokens=0) | {"logprob_start_len": first - 1}
        del body["rid"]  # The server would refuse a retry with the same id while the first attempt still runs.
        body |= {"top_logprobs_num": k} if k else {}
        async with semaphore:
            reply = await self._call(session, "/generate", body, _TOP_TOKEN_BYTES * k * (end - first + 1))
        rows = self._value(reply, "/generate", "meta_info", "input_token_logprobs")
        # Only the count is checked, since SGLang reports the id of the vocabulary's last token as 0.
        if len(rows) != end - first + 1:
            raise RunError(f"{self.name} did not score all {len(tokens)} tokens. Is its context shorter?")
        log_probs[first:end] = [np.nan if row[0] is None else row[0] for row in rows[1:]]
        log_probs[~sample.loss_mask] = 0
        if not np.isfinite(log_probs).all():
            raise RunError(f"{self.name} gave log-probs that are not finite.")
        if not k:
            return log_probs, TopLogProbs.empty(len(log_probs), k)
        tops = self._value(reply, "/generate", "meta_info", "input_top_logprobs")
        if [len(top or ()) for top in tops[1:]] != [k] * (end - first):
            raise RunError(f"{self.name} did not give its {k} likeliest tokens at each position.")
        # JSON has no infinity, so a token with no probability comes as null.
        pairs = np.array(
            [[(-np.inf if lp is None else lp, token) for lp, token, *_ in tops[1 + i]] for i in trained - first]
        )
        return log_probs, TopLogProbs(
            sample.loss_mask.copy(), pairs[..., 1].astype(np.int32), pairs[..., 0].astype(np.float32)
        )

    async def ask(self, session: aiohttp.ClientSession, path: str, body: dict[str, Any] | None, *keys: str) -> Any:
        """Send a request, with retries, and return the value at the path `keys` in its reply."""
        return self._value(await self._call(session, path, body), path, *keys)

    def _value(self, reply: Any, path: str, *keys: str) -> Any:
        for key in keys:
            if not isinstance(reply, dict) or reply.get(key) is None:
                raise RunError(f"{self.name} answered {path} without {key}.")
            reply = reply[key]
        return reply

    async def _call(
        self, session: aiohttp.ClientSession, path: str, body: dict[str, Any] | None, extra_bytes: int = 0
    ) -> Any:
        for delay in (0, *self._retry_delays):
            await asyncio.sleep(delay)
            try:
                return await call(session, self._url, path, body, self._timeout, extra_bytes=extra_bytes)
            except (ServiceLostError, RefusedError) as error:
                problem = str(error).removeprefix(f"{server_name(self._url)} ")
                if isinstance(error, RefusedError) and error.status < 500 and error.status not in _BUSY_STATUSES:
                    break
        raise RunError(f"{self.name} {problem}")


def check_teacher(url: str, spec: ModelSpec, *, longest: int = 0) -> None:
    """Raise InputError unless the server answers, has the student's tokenizer and takes `longest` tokens."""
    server, tokenizer = RemoteTeacher(url, timeout=_CHECK_SECONDS, retries=False), spec.tokenizer
    # The id past the student's last has no text, unless the teacher has more tokens.
    ids = [[token] for token in range(max(tokenizer.get_vocab().values()) + 2)]

    async def query(session: aiohttp.ClientSession) -> tuple[int, list[str], list[int]]:
        return (
            await server.ask(session, "/server_info", None, "max_req_input_len"),
            await server.ask(session, "/detokenize", {"tokens": ids, "skip_special_tokens": False}, "text"),
            await server.ask(session, "/tokenize", {"prompt": _SAMPLE_TEXT, "add_special_tokens": False}, "tokens"),
        )

    try:
        limit, texts, encoded = run_blocking(query)
    except RunError as error:
        raise InputError(f"{error} It must be a running SGLang server, with its tokenizer.") from error
    mismatch = f"{server.name} has another tokenizer than {spec.name}"
    for (token,), ours, theirs in zip(ids, tokenizer.batch_decode(ids), texts, strict=True):
        if ours != theirs:
            raise InputError(f"{mismatch}: token {token} is {theirs!r} there and {ours!r} here.")
    if encoded != tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False):
        raise InputError(f"{mismatch}: it splits the same text into other tokens.")
    if longest >= limit:
        raise InputError(
            f"{server.name} takes {limit - 1} tokens, and a sample may have {longest}. "
            "Lower --rollout-max-response-len or --rollout-max-prompt-len."
        )
