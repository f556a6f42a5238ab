"""Refused before any role starts."""

import socket
from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused
from on_ray.drivers import ONE_NODE, free_port, resource

ON_RAY = '--resource {"actor":[1,0],"rollout":[1,0]}'
UNITS = '--bus-options {"num_data_storage_units":2}'
SGLANG = "--rollout-backend sglang"


@pytest.fixture(autouse=True)
def _needs_ray():
    pytest.importorskip("ray")


@pytest.mark.parametrize(
    ("flags", "consent"),
    [
        (f"{ON_RAY} --bus-storage MooncakeStore", "--ray-open-ports"),
        (f"{ON_RAY} --bus-storage Yuanrong", "--ray-open-ports"),
        (f"{SGLANG} --sglang-engine-kinds prefill decode", "--sglang-open-ports"),
        (f'{SGLANG} --sglang-kv-events-config {{"publisher":"zmq"}}', "--sglang-open-ports"),
    ],
)
def test_listener_with_no_authentication_is_opened_only_if_asked(job, flags, consent):
    assert_refused(job.attempt(f"{flags} --dry-run"), "no authentication", consent)
    job.run(f"{flags} {consent} --dry-run")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ('{"num_storage_units":2}', "num_data_storage_units"),
        ('{"num_data_storage_units":0}', "from 1 to 1024"),
        ('{"metrics":{"enabled":true}}', "metrics cannot be set"),
        ('{"backend":{"storage_backend":"MooncakeStore"}}', "--bus-storage"),
    ],
)
def test_bus_option_that_nothing_reads_is_refused(job, options, cause):
    assert_refused(job.attempt(f"{ON_RAY} --bus-options {options} --dry-run"), "bus_options", cause)
    job.run(f"{ON_RAY} {UNITS} --dry-run")


@pytest.mark.ray  # Were it not refused, Ray would start.
def test_service_port_that_is_taken_is_refused_before_any_model_loads(job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(job.attempt(f"{ON_RAY} --service-port {taken.getsockname()[1]} --save run"), "--service-port")
    assert not Path("run").exists()


@pytest.mark.ray
def test_joined_cluster_with_no_token_is_refused(drivers, tmp_path_factory):
    home, port = tmp_path_factory.mktemp("h"), free_port()
    drivers.environment |= {"HOME": str(home), "RAY_AUTH_MODE": "disabled", **ONE_NODE}
    drivers.start_head(home, port)
    drivers.start(f"--config job.yaml {resource()} --ray-address 127.0.0.1:{port} --save run")
    log = drivers.finish(2)
    assert "Ray runs without a token" in log
    assert "--ray-open-ports" in log
    assert not Path("run").exists()
