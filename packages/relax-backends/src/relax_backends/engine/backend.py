"""The descriptor of the embedded engine."""

from __future__ import annotations

from typing import TYPE_CHECKING

from relax_backends.backend import EngineContext, RolloutBackend

if TYPE_CHECKING:
    from relax_backends.backend_config import BackendConfig
    from relax_backends.model.spec import ModelSpec
    from relax_core import Engine


class EmbeddedBackend(RolloutBackend):
    name = "embedded"
    has_fast_path = True

    def open(self, config: BackendConfig, spec: ModelSpec, context: EngineContext) -> Engine:
        from relax_backends.engine.engine import EmbeddedEngine
        from relax_backends.memory import check_engine_memory
        from relax_backends.model.policy import Policy

        if context.policy:
            return EmbeddedEngine(context.policy(), config)
        check_engine_memory(spec, config, context.work)
        return EmbeddedEngine(Policy(spec), config)
