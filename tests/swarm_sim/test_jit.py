import numpy as np
from numba.core.caching import CacheImpl

from swarm_sim.jit import cached


def double(values):
    values[0] *= 2


def test_jit_is_cached_and_works_with_nowhere_to_write(monkeypatch):
    assert cached(double).stats.cache_path
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    compiled, values = cached(double), np.ones(1)
    compiled(values)
    assert (values[0], compiled.stats.cache_path) == (2, None)
