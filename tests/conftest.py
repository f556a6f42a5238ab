import gc
import os
import shutil
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import psutil
import pytest

from fork_server import ForkServers
from tiny_models import save_tiny_model

# Torch reads these when it is first imported, here and in subprocesses. Threads only slow tiny models down.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

# What the fork server imports. Only the last list may import Ray.
PRELOADED = [
    *("torch.distributed.checkpoint", "torch._dynamo", "tensordict", "transformers.models.llama.modeling_llama"),
    *("transformers.models.auto.tokenization_auto", "transformers.models.auto.modeling_auto", "peft"),
    *("aiohttp.web", "fastapi", "grpc", "pandas", "pydantic_core", "requests", "rich.console", "uvicorn", "zmq"),
    *("relax_app.cli", "relax_app.single_run", "relax_backends.loader", "relax_rollout.task", "relax_core.job"),
    *("swarm_app.cli", "swarm_app.single_run", "swarm_sim.transport", "tensorboardX"),
    *("relax_backends.engine.engine", "relax_backends.trainer.sharded", "relax_backends.weight_sync"),
]
PRELOADED_BACKENDS = ["relax_backends.megatron.trainer", "relax_backends.sglang.engine"]
PRELOADED_ON_RAY = [
    *("ray.serve._private.controller", "ray.dashboard.modules.reporter.reporter_agent", "uvloop"),
    *("relax_core.cluster.runtime", "relax_core.cluster.bus.connection", "relax_core.cluster.assembly"),
]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--backends", action="store_true", help="run the tests of Megatron and SGLang, and no others")


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    """Collection imports torch and transformers, whose objects every garbage collection would otherwise scan."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    wanted = config.getoption("backends")
    config.hook.pytest_deselected(items=[item for item in items if _needs_backends(item) != wanted])
    items[:] = [item for item in items if _needs_backends(item) == wanted]
    # Under `--dist loadgroup`, a module stays on one worker to share its fixtures. Whole runs on Ray share nothing.
    for item in items:
        if item.path.parent.name != "on_ray" and config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def _needs_backends(item: pytest.Item) -> bool:
    return item.get_closest_marker("backends") is not None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """A backend's test that skips would let a broken environment pass. Only the lack of a GPU excuses it."""
    report = yield
    if report.skipped and _needs_backends(item) and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
    return report


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    # Ray's processes listen on every interface, and it looks for cloud metadata services when it starts.
    if item.get_closest_marker("ray") and [name for name, nic in psutil.net_if_stats().items() if nic.isup] != ["lo"]:
        pytest.skip("starts Ray: run `make test-ray`")


@pytest.fixture(autouse=True)
def _built_in_algorithms() -> Iterator[None]:
    """A test's plugin may replace a built-in algorithm, which later tests must not inherit."""
    yield
    if registry := sys.modules.get("relax_core.algorithms.registry"):
        for name, algorithm in registry.BUILT_IN.items():
            registry.register_algorithm(name, algorithm)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """`tiny_model(family="llama", **overrides)` gives a saved model's folder. Tests share it: do not write there."""
    folders: dict[str, Path] = {}

    def saved(family: str = "llama", **overrides: Any) -> Path:
        key = repr((family, sorted(overrides.items())))
        if key not in folders:
            folders[key] = save_tiny_model(tmp_path_factory.mktemp(family), family, **overrides)
        return folders[key]

    return saved


@pytest.fixture(scope="session")
def fork_servers(pytestconfig: pytest.Config) -> Iterator[ForkServers]:
    # On a GPU machine, importing Megatron starts CUDA, which a fork could then not use.
    with_backends = pytestconfig.getoption("backends") and not shutil.which("nvidia-smi")
    with ForkServers() as servers:
        servers.start(PRELOADED + (PRELOADED_BACKENDS if with_backends else []), ray_modules=PRELOADED_ON_RAY)
        yield servers


@pytest.fixture
def warm_python(fork_servers: ForkServers, monkeypatch: pytest.MonkeyPatch) -> ForkServers:
    """Python processes that the test starts, directly or not, skip their heavy imports. See `fork_server`."""
    fork_servers.enable(monkeypatch)
    return fork_servers


@pytest.fixture(scope="module")
def cluster(fork_servers: ForkServers) -> Iterator[Any]:
    """One private Ray cluster for a module's tests, which carry the `ray` mark."""
    from relax_core.cluster.session import ray_session

    with pytest.MonkeyPatch.context() as monkeypatch:
        fork_servers.enable(monkeypatch)
        with ray_session(None, start_timeout=240) as cluster:
            yield cluster
