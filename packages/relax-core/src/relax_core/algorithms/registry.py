"""Algorithms by name."""

from collections.abc import Iterable

from relax_core.algorithms.cispo import CISPO
from relax_core.algorithms.dapo import DAPO
from relax_core.algorithms.dppo import DPPO
from relax_core.algorithms.dr_grpo import DR_GRPO
from relax_core.algorithms.gdpo import GDPO
from relax_core.algorithms.grpo import GRPO
from relax_core.algorithms.gspo import GSPO
from relax_core.algorithms.interface import Algorithm
from relax_core.algorithms.ppo import PPO
from relax_core.algorithms.reinforce_plus_plus import REINFORCE_PLUS_PLUS, REINFORCE_PLUS_PLUS_BASELINE
from relax_core.algorithms.rloo import RLOO
from relax_core.algorithms.sapo import SAPO
from relax_core.errors import InputError, suggest
from relax_core.plugins import import_module

BUILT_IN = {
    "grpo": GRPO,
    "dapo": DAPO,
    "dr_grpo": DR_GRPO,
    "gspo": GSPO,
    "sapo": SAPO,
    "cispo": CISPO,
    "dppo": DPPO,
    "gdpo": GDPO,
    "rloo": RLOO,
    "reinforce_plus_plus": REINFORCE_PLUS_PLUS,
    "reinforce_plus_plus_baseline": REINFORCE_PLUS_PLUS_BASELINE,
    "ppo": PPO,
}
_algorithms = dict(BUILT_IN)


def register_algorithm(name: str, algorithm: Algorithm) -> None:
    """Offer `algorithm` as `--advantage-estimator NAME`. It replaces any of that name, even a built-in one."""
    if not isinstance(algorithm, Algorithm):
        raise InputError(f"Register '{name}' as Algorithm(advantage=..., loss=...), not a {type(algorithm).__name__}.")
    # Training would wait for ever for a field that no role writes.
    if not {"ref_log_probs", "values"}.issuperset(algorithm.needs):
        raise InputError(f"'{name}' needs {algorithm.needs!r}. Give a list of 'ref_log_probs', 'values' or both.")
    _algorithms[name] = algorithm


def get_algorithm(name: str, plugins: Iterable[str] = ()) -> Algorithm:
    """The algorithm of that name, once `plugins` have been imported."""
    for plugin in plugins:
        import_module(plugin)
    if name not in _algorithms:
        raise InputError(f"advantage_estimator: there is no algorithm '{name}'. {suggest(name, _algorithms)}")
    return _algorithms[name]
