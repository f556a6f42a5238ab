import pytest

from end_to_end.conftest import job  # noqa: F401
from on_ray.drivers import Drivers


@pytest.fixture
def drivers(job, warm_python):  # noqa: F811
    with Drivers(warm_python) as started:
        yield started
