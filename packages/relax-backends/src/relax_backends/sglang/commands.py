"""The command lines and environments of an engine's servers and router. It starts nothing."""

import json
import os
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import JsonValue

from relax_backends.config import EngineConfig
from relax_backends.hardware import GIB
from relax_backends.megatron.families import is_qwen3_5
from relax_backends.memory import cache_tokens
from relax_backends.model.spec import ModelSpec
from relax_backends.sglang import qwen3_5
from relax_backends.sglang.api import Endpoint
from relax_backends.sglang.config import Kind, SglangConfig
from relax_core import InputError

HOST = "127.0.0.1"
LAUNCHER = Path(__file__).parent / "inside" / "serve.py"
SHARED_GPU_FRACTION = 0.7
"""The part of a GPU for weights and cache when a sleeping trainer keeps its context and buffers there too."""

# SGLang refuses prompts within 7 tokens of its context's or its cache's end.
_MARGIN = 8
_NOT_INHERITED = (
    *("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV"),
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"),
    *("SGLANG_RETURN_ORIGINAL_LOGPROB", "SGLANG_SANITIZE_NAN_LOGITS", "SGLANG_USE_CPU_ENGINE"),
)


@dataclass(frozen=True)
class Command:
    name: str
    arguments: list[str]
    environment: dict[str, str]
    endpoint: Endpoint


@dataclass(frozen=True, kw_only=True)
class Commands:
    """`environment` is this process's own, and `folder` holds the logs. Close `reserved_ports` once all listen."""

    spec: ModelSpec
    config: SglangConfig
    engine: EngineConfig
    sleeps: bool = False
    threads: int = 1
    longest: int | None = None
    routed_experts: bool = False
    environment: Mapping[str, str] = field(default_factory=os.environ.copy)
    folder: Path = field(default_factory=lambda: Path(tempfile.mkdtemp(prefix="relax-sglang-")))
    reserved_ports: ExitStack = field(default_factory=ExitStack)

    def servers(self) -> list[Command]:
        kinds = self.config.sglang_engine_kinds
        return [self._server(index, kind) for index, kind in enumerate(kinds) if kind != "placeholder"]

    def router(self, servers: Sequence[Endpoint]) -> Command:
        port = self._reserve_port()
        options: dict[str, JsonValue] = {
            "host": HOST,
            "port": port,
            "prometheus_host": HOST,
            "prometheus_port": self._reserve_port(),
            "worker_urls": [server.url for server in servers if server.kind == "regular"] or False,
            "pd_disaggregation": servers[0].kind != "regular",
            "worker_startup_check_interval": 1,
            "request_timeout_secs": 24 * 3600,
            "log_level": "warn",
            # The engine watches the servers, and aborts on purpose. A retry would bring an aborted request back.
            "disable_health_check": True,
            "disable_circuit_breaker": True,
            "disable_retries": True,
        }
        arguments = [self._python, str(LAUNCHER), "router", *flags(options)]
        for server in servers:
            if server.kind == "prefill":
                arguments += ["--prefill", server.url, str(server.bootstrap_port)]
            elif server.kind == "decode":
                arguments += ["--decode", server.url]
        return Command("router", arguments, self._environment(), Endpoint(f"http://{HOST}:{port}"))

    @property
    def _python(self) -> str:
        # The path is not resolved, since a virtual environment's interpreter is a symlink.
        return str(Path(self.config.sglang_python or sys.executable).expanduser())

    def _reserve_port(self) -> int:
        """Bind a free port so that no one else gets it. The server can bind it too, as this socket never listens."""
        holder = self.reserved_ports.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        return int(holder.getsockname()[1])

    def _server(self, index: int, kind: Kind) -> Command:
        name, port = f"{kind}-{index}", self._reserve_port()
        bootstrap_port = self._reserve_port() if kind == "prefill" else None
        options: dict[str, JsonValue] = {
            "model_path": self.spec.name,
            "revision": self.spec.files.commit or False,
            "host": HOST,
            "port": port,
            "device": self.spec.device.type,
            "dtype": str(self.spec.dtype).removeprefix("torch."),
            "tp_size": self.config.rollout_num_gpus_per_engine,
            "disaggregation_mode": kind != "regular" and kind,
            "disaggregation_bootstrap_port": bootstrap_port or False,
            "context_length": self.spec.context_length + _MARGIN,
            "max_running_requests": self.engine.max_running_requests,
            # Our launcher replaces this backend with the seeded sampler.
            "sampling_backend": "pytorch",
            "grammar_backend": "none",
            "sleep_on_idle": True,  # Otherwise an idle server spins on a core.
            "log_level_http": "warning",
            "enable_return_routed_experts": self.routed_experts,
        }
        if "max_prefill_tokens" in EngineConfig.changed_in(self.engine):
            options["chunked_prefill_size"] = self.engine.max_prefill_tokens
        if is_qwen3_5(self.spec.text_config):
            options |= self._qwen3_5_options()
        elif self.spec.architecture.model_type == "mistral3":
            # transformers reads this from the wrapper's config, and SGLang from the language model's.
            is_tied = self.spec.architecture.tie_word_embeddings
            options["json_model_override_args"] = {"text_config": {"tie_word_embeddings": is_tied}}
        elif self.spec.architecture.model_type == "gemma3":
            # In transformers, the wrapper does not apply its language model's cap.
            options["json_model_override_args"] = {"text_config": {"final_logit_softcapping": None}}
        environment = self._environment() | {
            # Rendezvous through a file, since torch's TCP store would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self.folder / name}.store",
            # This is only for the margin: no request reaches past the model's own context.
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
            # A health check that generated would read memory that a sleeping server has released.
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
            # A convolution's last inputs would be kept in bfloat16, whatever the model's dtype.
            "SGLANG_MAMBA_CONV_DTYPE": str(options["dtype"]),
        }
        if self.spec.device.type == "cuda":
            options |= self._gpu_options()
            environment = self._gpu_environment(environment, index)
        else:
            options |= self._cpu_options(kind)
            environment = self._cpu_environment(environment)
        arguments = [self._python, str(LAUNCHER), "server", *flags(options | self.config.sglang_options)]
        first_gpu = index * self.config.rollout_num_gpus_per_engine
        return Command(
            name, arguments, environment, Endpoint(f"http://{HOST}:{port}", kind, bootstrap_port, first_gpu)
        )

    def _qwen3_5_options(self) -> dict[str, JsonValue]:
        options = {"json_model_override_args": qwen3_5.config_overrides(self.spec)}
        if self.spec.device.type == "cpu" or self.engine.kv_cache_gib:
            # However small the KV cache, SGLang would fill nearly half of the free memory with recurrent states.
            budget = cache_tokens(self.spec, self.engine) * self.spec.cache_bytes_per_token
            slots = qwen3_5.state_slots(self.spec.text_config, self.engine.max_running_requests, budget)
            options["max_mamba_cache_size"] = slots
        return options

    def _cpu_options(self, kind: Kind) -> dict[str, JsonValue]:
        # SGLang fills its whole cache with zeros at the start, so it gets no more than the run can use.
        needed = self.engine.max_running_requests * (self.longest or self.spec.context_length)
        return {
            "max_total_tokens": min(cache_tokens(self.spec, self.engine), max(needed, 128)) + _MARGIN,
            "attention_backend": "torch_native",
            "disable_overlap_schedule": True,
            # The default is memory that is registered with CUDA.
            "disaggregation_decode_retraction_backup": kind == "decode" and "cpu_tensor",
        }

    def _cpu_environment(self, environment: dict[str, str]) -> dict[str, str]:
        # Unless it is told each rank's cores, SGLang wants a NUMA node for each.
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        binding = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * self.config.rollout_num_gpus_per_engine)}
        return binding | environment | {"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1", "MC_FORCE_TCP": "1"}

    def _gpu_options(self) -> dict[str, JsonValue]:
        options: dict[str, JsonValue] = {}
        if self.engine.kv_cache_gib:
            options["max_total_tokens"] = int(self.engine.kv_cache_gib * GIB) // self.spec.cache_bytes_per_token
        if self.sleeps:
            # Without the copy on the host, weights come back from a sleep as whatever the memory then holds.
            options |= {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
            options["mem_fraction_static"] = SHARED_GPU_FRACTION
        return options

    def _gpu_environment(self, environment: dict[str, str], index: int) -> dict[str, str]:
        needed, each = self.config.gpus_per_engine, self.config.rollout_num_gpus_per_engine
        visible = self.environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(needed))))
        gpus = [gpu.strip() for gpu in visible.split(",") if gpu.strip()]
        if len(gpus) < needed:
            raise InputError(f"An engine needs {needed} GPUs, and CUDA_VISIBLE_DEVICES names {len(gpus)}.")
        environment = environment | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[index * each : (index + 1) * each])}
        if self.sleeps:
            # The trainer's ranks may fill the GPUs unevenly, and the memory saver cannot track expandable segments.
            environment["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
            for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
                environment.pop(name, None)
        return environment

    def _environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in self.environment.items() if name not in _NOT_INHERITED}
        # SGLang's own calls to itself, and the router's, must not go through a proxy either.
        direct = ",".join(filter(None, [HOST, inherited.get("no_proxy") or inherited.get("NO_PROXY")]))
        # Kernels that are compiled on first use need the tools, such as ninja, beside the interpreter.
        tools = [str(Path(self._python).parent.absolute())] if "/" in self._python else []
        return inherited | {
            **dict.fromkeys(("no_proxy", "NO_PROXY"), direct),
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self.threads)),
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
            "PATH": ":".join(filter(None, [*tools, inherited.get("PATH")])),
            "SGLANG_HOST_IP": HOST,
            "PYTHONUNBUFFERED": "1",
            "RELAX_SGLANG_OWNED": "1",
        }


def flags(options: Mapping[str, JsonValue]) -> list[str]:
    """True is a bare flag, false and null leave it out, a list gives several values, and a mapping gives JSON."""
    arguments = []
    for name, value in options.items():
        if value is not False and value is not None:
            values = [] if value is True else value if isinstance(value, list) else [value]
            arguments += [f"--{name.replace('_', '-')}", *(v if isinstance(v, str) else json.dumps(v) for v in values)]
    return arguments
