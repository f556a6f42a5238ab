"""The descriptor of the torch trainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from relax_backends.backend import TrainBackend

if TYPE_CHECKING:
    from relax_backends.backend_config import BackendConfig
    from relax_backends.model.policy import Policy
    from relax_backends.model.spec import ModelSpec
    from relax_core import Trainer


class TorchBackend(TrainBackend):
    name = "torch"
    has_fast_path = True
    supports_lora = True

    def open(
        self, config: BackendConfig, spec: ModelSpec, *, ranks: int, updates: int, policy: Callable[[], Policy]
    ) -> Trainer:
        if ranks > 1:
            from relax_backends.trainer.sharded import ShardedTrainer

            return ShardedTrainer(spec, config, updates)
        from relax_backends.trainer.trainer import TorchTrainer

        return TorchTrainer(policy(), config, updates)
