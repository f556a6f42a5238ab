"""Launches an engine's SGLang servers, or attaches to a running one."""

import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relax_backends.model.spec import ModelSpec
from relax_backends.sglang.api import Endpoint, RefusedError, call_blocking
from relax_backends.sglang.commands import LAUNCHER, Commands
from relax_backends.sglang.config import require_supported, serves_media
from relax_backends.sglang.media import NO_MEDIA
from relax_backends.sglang.misfit import misfit
from relax_backends.sglang.process import Process
from relax_core import InputError, RunError, ServiceLostError, is_http_url, shown_url

logger = logging.getLogger(__name__)

WEIGHTS, CACHE = "weights", "kv_cache"
"""SGLang's tags for the parts of its memory."""

_POLL_SECONDS = 0.2
_EXIT_SECONDS = 3.0


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """Requests go to `url`, and may have `capacity` tokens. A sleep releases the `releasable` memory."""

    servers: list[Endpoint]
    url: str
    tp_size: int
    capacity: int
    releasable: frozenset[str]
    processes: list[Process] = field(default_factory=list)
    folder: Path | None = None
    is_local: bool = False
    """The servers can read this process's shared memory and GPUs."""

    def stop(self, *, keep_logs: bool) -> None:
        _stop(self.processes)
        if self.folder and not keep_logs:
            shutil.rmtree(self.folder, ignore_errors=True)


def launch(commands: Commands, timeout: float) -> Deployment:
    deadline, folder, longest = time.monotonic() + timeout, commands.folder, commands.longest
    processes: list[Process] = []

    def await_ready(process: Process, ready: Callable[[str], bool]) -> None:
        while not ready(process.command.endpoint.url):
            if dead := next((other for other in processes if other.exited), None):
                raise dead.start_error("did not start")
            if time.monotonic() > deadline:
                raise process.start_error(f"was not ready after {timeout:g} s")
            time.sleep(_POLL_SECONDS)
        process.record_workers()

    def has_every_server(reply: Any) -> bool:
        return bool(sum(worker["is_healthy"] for worker in reply["workers"]) == len(servers))

    try:
        with commands.reserved_ports:
            processes.extend(Process(command, folder) for command in commands.servers())
            for process in processes:
                await_ready(process, _answers)
            servers = [process.command.endpoint for process in processes]
            if len(servers) > 1:
                processes.append(Process(commands.router(servers), folder))
                await_ready(processes[-1], lambda url: _answers(url, "/workers", has_every_server))
        infos = [call_blocking(server.url, "/server_info", timeout=timeout) for server in servers]
        capacity = min(info["max_req_input_len"] for info in infos)
        if longest and capacity < min(longest, commands.spec.context_length):
            raise InputError(
                f"A sample of {longest} tokens does not fit in SGLang's {capacity}. Raise --kv-cache-gib, "
                "--sglang-mem-fraction-static or --sglang-context-length, or lower --rollout-max-response-len."
            )
    except BaseException as error:
        _stop(processes)
        if not isinstance(error, RunError):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    return Deployment(
        servers=servers,
        url=processes[-1].command.endpoint.url,
        tp_size=commands.config.rollout_num_gpus_per_engine,
        capacity=capacity,
        releasable=frozenset({WEIGHTS, CACHE} if commands.sleeps else ()),
        processes=processes,
        folder=folder,
        is_local=True,
    )


def attach(
    spec: ModelSpec, url: str, *, timeout: float, routed_experts: bool = False, longest: int | None = None
) -> Deployment:
    require_supported(spec)
    url = url.rstrip("/")
    if not is_http_url(url):
        raise InputError("sglang_urls: one of them is not an address such as http://127.0.0.1:30000.")
    try:
        info = call_blocking(url, "/server_info", timeout=timeout)
    except RefusedError as error:
        raise InputError(f"sglang_urls: {error}") from error
    if problem := _incompatibility(info, spec) or misfit(url, info, spec, longest, timeout):
        raise InputError(f"sglang_urls: the server at {shown_url(url)} {problem}.")
    if routed_experts and not info.get("enable_return_routed_experts"):
        raise InputError(
            f"use_rollout_routing_replay: the server at {shown_url(url)} must be started with "
            "--enable-return-routed-experts."
        )
    releasable = {CACHE, WEIGHTS} if info["enable_weights_cpu_backup"] else {CACHE}
    deadline = time.monotonic() + timeout
    if not info["enable_memory_saver"]:
        releasable = set()
        # An engine that was killed may have left it paused, in the middle of an update.
        with suppress(RefusedError):
            call_blocking(url, "/end_weight_update", {}, timeout=timeout)
        call_blocking(url, "/continue_generation", {"torch_empty_cache": False}, timeout=timeout)
    while not _answers(url):
        if time.monotonic() > deadline:
            # SGLang does not tell what it has released, and crashes when asked to resume anything else.
            raise RunError(
                f"SGLang at {shown_url(url)} is not ready after {timeout:g} s. If a run left it asleep, restart it."
            )
        time.sleep(_POLL_SECONDS)
    if serves_media(spec):
        _require_media_plugin(url, timeout)
    is_seeded = _respects_seeds(url, timeout)
    # Only our launcher applies the window. SGLang alone respects seeds only in its deterministic mode.
    if _has_mistrals_window(spec) and (not is_seeded or info.get("enable_deterministic_inference")):
        raise InputError(
            f"sglang_urls: the server at {shown_url(url)} would ignore the model's sliding window. Start it as "
            f"`python {LAUNCHER} server --sampling-backend pytorch FLAGS`, without --enable-deterministic-inference."
        )
    if not is_seeded:
        logger.warning(
            "SGLang at %s ignores seeds, and applies top-p to all tokens, not to what top-k leaves. To sample as "
            "launched servers do, start it as `python %s server --sampling-backend pytorch FLAGS`.",
            shown_url(url),
            LAUNCHER,
        )
    return Deployment(
        servers=[Endpoint(url)],
        url=url,
        tp_size=info["tp_size"],
        capacity=info["max_req_input_len"],
        releasable=frozenset(releasable),
    )


def _has_mistrals_window(spec: ModelSpec) -> bool:
    config = spec.text_config
    return config.model_type == "mistral" and (config.sliding_window or spec.context_length) < spec.context_length


def _require_media_plugin(url: str, timeout: float) -> None:
    body = {"input_ids": [0], "sampling_params": {"max_new_tokens": 1}, **NO_MEDIA}
    try:
        call_blocking(url, "/generate", body, timeout=timeout)
    except RefusedError as error:
        raise InputError(
            f"sglang_urls: the server at {shown_url(url)} cannot be sent media as the trainer sees them. "
            f"Start it as `python {LAUNCHER} server --sampling-backend pytorch FLAGS`."
        ) from error


def _incompatibility(info: Any, spec: ModelSpec) -> str | None:
    if not isinstance(info, dict) or "max_req_input_len" not in info:
        return "is not an SGLang server. Name the servers themselves, not their router"
    needed = {"dp_size": 1, "pp_size": 1, "disaggregation_mode": "null", "kv_cache_dtype": "auto"}
    unset = ("speculative_algorithm", "quantization", "preferred_sampling_params", "skip_tokenizer_init")
    wrong = [name for name, value in needed.items() if info.get(name, value) != value]
    if wrong := wrong + [name for name in unset if info.get(name)]:
        return f"must be started without --{wrong[0].replace('_', '-')}"
    dtype = str(spec.dtype).removeprefix("torch.")
    if info["dtype"] not in ("auto", dtype):
        return f"computes in {info['dtype']}, and the run in {dtype}"
    return None


def _respects_seeds(url: str, timeout: float) -> bool:
    sampling = {"max_new_tokens": 4, "temperature": 100.0, "sampling_seed": 0, "ignore_eos": True}
    body = {"input_ids": [0], "sampling_params": sampling}
    first, second = (call_blocking(url, "/generate", body, timeout=timeout)["output_ids"] for _ in range(2))
    return bool(first == second)


def _answers(url: str, path: str = "/ready", accept: Callable[[Any], bool] = lambda _: True) -> bool:
    with suppress(RefusedError, ServiceLostError):
        return accept(call_blocking(url, path, timeout=2))
    return False


def _stop(processes: list[Process]) -> None:
    for process in processes:
        process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    for process in processes:
        process.wait(deadline)
