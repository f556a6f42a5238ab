import pytest

from relax_core.cluster.session import ray_session


@pytest.fixture(scope="module")
def cluster():
    """One private Ray cluster for a module's tests, which carry the `ray` mark."""
    with ray_session(None, start_timeout=240) as cluster:
        yield cluster
