"""The trainers and engines by name."""

from relax_backends.backend import Backend, RolloutBackend, TrainBackend
from relax_backends.engine.backend import EmbeddedBackend
from relax_backends.megatron.backend import MegatronBackend
from relax_backends.sglang.backend import SglangBackend
from relax_backends.trainer.backend import TorchBackend
from relax_core import InputError

TRAIN_BACKENDS: dict[str, TrainBackend] = {}
ROLLOUT_BACKENDS: dict[str, RolloutBackend] = {}


def register_backend(backend: Backend) -> None:
    """Offer a trainer as `--train-backend NAME`, or an engine as `--rollout-backend NAME`."""
    if isinstance(backend, TrainBackend):
        TRAIN_BACKENDS[backend.name] = backend
    elif isinstance(backend, RolloutBackend):
        ROLLOUT_BACKENDS[backend.name] = backend
    else:
        raise InputError(f"Register an instance of a TrainBackend or of a RolloutBackend, not {backend!r}.")


for _backend in (TorchBackend(), MegatronBackend(), EmbeddedBackend(), SglangBackend()):
    register_backend(_backend)
