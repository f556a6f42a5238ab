import pytest

from end_to_end.conftest import job  # noqa: F401
from on_ray.drivers import Drivers


@pytest.fixture
def drivers(job):  # noqa: F811
    with Drivers() as started:
        yield started
