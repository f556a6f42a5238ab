import pytest

from on_ray.conftest import drivers, job  # noqa: F401
from sglang_servers import forked_servers


@pytest.fixture
def fork_server():
    with forked_servers():
        yield
