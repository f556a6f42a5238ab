"""Where a step's time goes."""

from collections import Counter
from collections.abc import Callable

from relax_backends.doctor.limits import now
from relax_backends.engine.decoder import Decoder
from relax_backends.engine.tree_runner import TreeRunner
from relax_backends.trainer.optimizer import Optimizer
from relax_backends.trainer.trainer import TorchTrainer

PHASES = {
    "prefill": (TreeRunner, "_prefill"),
    "decode": (Decoder, "step"),
    "backward": (TorchTrainer, "backward"),
    "optimizer": (Optimizer, "step"),
}


def time_phases() -> Counter[str]:
    """Seconds in each phase, summed from now on."""
    spent: Counter[str] = Counter()

    def timed(phase: str, original: Callable) -> Callable:
        def call(*args):
            began = now()
            result = original(*args)
            spent[phase] += now() - began
            return result

        return call

    for phase, (owner, method) in PHASES.items():
        setattr(owner, method, timed(phase, getattr(owner, method)))
    return spent
