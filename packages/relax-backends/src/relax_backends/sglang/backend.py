"""The descriptor of the SGLang engine."""

from __future__ import annotations

import os.path
import shutil
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from relax_backends.backend import EngineContext, RolloutBackend, Unused
from relax_backends.config import EngineConfig
from relax_backends.sglang.config import SglangConfig, require_supported
from relax_core import InputError

if TYPE_CHECKING:
    from relax_backends.backend_config import BackendConfig
    from relax_backends.model.spec import ModelSpec
    from relax_core import Engine


class SglangBackend(RolloutBackend):
    name = "sglang"
    settings = tuple(SglangConfig.model_fields)
    runs_servers = True

    def implied_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """SGLang takes most of each GPU that it shares, so a colocated trainer has to move out."""
        on_gpus = all((given.get("resource") or {}).get(role, (0, 0))[1] for role in ("actor", "rollout"))
        return {"offload_train": True} if on_gpus and not (given.get("fully_async") or given.get("hybrid")) else {}

    def gpus_per_engine(self, config: BackendConfig) -> int:
        return config.gpus_per_engine

    def model_shards(self, config: BackendConfig) -> int:
        return config.rollout_num_gpus_per_engine

    def urls(self, config: BackendConfig) -> Sequence[str]:
        return config.sglang_urls

    def check(self, config: BackendConfig, models: Sequence[ModelSpec], *, dry_run: bool) -> None:
        model, python = models[0], None if config.sglang_urls or dry_run else config.sglang_python
        if python and not shutil.which(os.path.expanduser(python)):  # noqa: PTH111
            raise InputError(f"sglang_python: there is no program {python}. In the repository, run: make backends")
        _check_heads_divide(config.rollout_num_gpus_per_engine, model)
        require_supported(model, config.rollout_num_gpus_per_engine)

    def unused_settings(self, config: BackendConfig) -> Iterable[Unused]:
        if "genrm" in config.role_names:  # A judge always has an embedded engine, which reads these settings.
            return ()
        return [
            (True, ["cuda_graphs"], "it is for the embedded engine, and SGLang has its own"),
            (config.sglang_urls, EngineConfig.model_fields, "the servers of --sglang-urls keep their own settings"),
        ]

    def describe(self, config: BackendConfig, ranks: int) -> str:
        servers = "attached" if config.sglang_urls else " + ".join(config.sglang_engine_kinds)
        return f"SGLang, {servers}, TP {config.rollout_num_gpus_per_engine}"

    def open(self, config: BackendConfig, spec: ModelSpec, context: EngineContext) -> Engine:
        from relax_backends.hardware import GIB
        from relax_backends.memory import cache_tokens
        from relax_backends.sglang.engine import SglangEngine

        if context.url:
            return SglangEngine.attach(spec, context.url, timeout=config.service_start_timeout)
        if context.policy and context.shares_gpus:  # Otherwise SGLang would fill the GPU before the trainer loads.
            config = config.with_derived(kv_cache_gib=cache_tokens(spec, config) * spec.cache_bytes_per_token / GIB)
        return SglangEngine.launch(
            spec,
            SglangConfig.part_of(config),
            EngineConfig.part_of(config),
            start_timeout=config.service_start_timeout,
            sleeps=context.shares_gpus,
            threads=context.threads,
            longest=context.work.longest_generated,
        )


def _check_heads_divide(gpus: int, model: ModelSpec) -> None:
    if gpus == 1:
        return
    heads, kv_heads = model.text_config.num_attention_heads, model.cache_shape[1]
    # SGLang copies key-value heads where it has more ranks than there are.
    fitting = [size for size in range(heads, 0, -1) if heads % size == 0 and 0 in (kv_heads % size, size % kv_heads)]
    if gpus not in fitting:
        raise InputError(
            f"rollout_num_gpus_per_engine ({gpus}) does not divide the model's {heads} attention heads and {kv_heads} "
            f"key-value heads. The nearest that does is {min(fitting, key=lambda size: abs(size - gpus))}."
        )
