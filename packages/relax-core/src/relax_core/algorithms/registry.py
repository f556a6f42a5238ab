"""Algorithms by name."""

from collections.abc import Iterable

from relax_core.algorithms.dapo import DAPO
from relax_core.algorithms.grpo import GRPO
from relax_core.algorithms.gspo import GSPO
from relax_core.algorithms.interface import Algorithm
from relax_core.algorithms.ppo import PPO
from relax_core.algorithms.sapo import SAPO
from relax_core.errors import InputError, suggest
from relax_core.plugins import import_module

BUILT_IN = {"grpo": GRPO, "dapo": DAPO, "gspo": GSPO, "sapo": SAPO, "ppo": PPO}
_algorithms = dict(BUILT_IN)


def register_algorithm(name: str, algorithm: Algorithm) -> None:
    """Offer `algorithm` as `--advantage-estimator NAME`. Registering your own name again replaces it."""
    if name in BUILT_IN:
        raise InputError(f"'{name}' is a built-in algorithm. Register yours under another name.")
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
