"""Two Ray nodes, each in a network namespace that has loopback and a veth link to the other."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from end_to_end.jobs import column
from on_ray.drivers import assert_each_prompt_trained_once, resource, status

pytestmark = pytest.mark.ray

HEAD, WORKER = "10.99.0.1", "10.99.0.2"


def network_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


def test_run_spans_two_nodes(drivers, tmp_path_factory):
    home = tmp_path_factory.mktemp("h")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    secrets = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex(), "RELAX_TOKEN": os.urandom(16).hex()}
    drivers.environment |= {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", **secrets}
    drivers.environment["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    drivers.environment["PYTHONPATH"] += f"{os.pathsep}{Path(__file__).parents[1]}"

    holders = [subprocess.Popen(["unshare", "--net", "sleep", "3000"], env=drivers.environment) for _ in range(2)]
    while any(network_of(holder.pid) == network_of("self") for holder in holders):
        time.sleep(0.01)
    head, worker = (["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders)
    subprocess.check_call([*head, *f"ip link add wire type veth peer name wire netns {holders[1].pid}".split()])
    for inside, address in ((head, HEAD), (worker, WORKER)):
        for command in ("link set lo up", f"address add {address}/30 dev wire", "link set wire up"):
            subprocess.check_call([*inside, "ip", *command.split()])

    start = [str(Path(sys.executable).with_name("ray")), "start", "--num-cpus=4", "--object-store-memory=200000000"]
    # The second node has a disk of its own at this path.
    Path("local").mkdir()
    own_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none local && exec "$@"', "sh"]
    for inside, flags in (
        (head, f'--head --port=6399 --include-dashboard=false --node-ip-address={HEAD} --resources={{"left":1}}'),
        ([*worker, *own_disk], f'--address={HEAD}:6399 --node-ip-address={WORKER} --resources={{"right":1}}'),
    ):
        subprocess.check_call([*inside, *start, *flags.split()], env=drivers.environment, stdout=subprocess.DEVNULL)

    flags = (
        f"--config job.yaml --fully-async --max-staleness 1 {resource()} --ray-address {HEAD}:6399 "
        "--node-resources actor left rollout right --num-rollout 30 --save run"
    )
    drivers.start(flags, prefix=head)
    assert "service_host: the cluster has 2 nodes" in drivers.finish(2)
    drivers.start(f"{flags} --service-host {HEAD} --node-resources actor right --save local/run", prefix=head)
    assert f"local/run is not on a disk that is shared with {WORKER}" in drivers.finish(2)
    assert not list(Path("local").iterdir())
    drivers.start(f"{flags} --service-host {HEAD}", prefix=head)
    drivers.until(lambda: status("run").get("state") == "running")
    services = status("run")["services"]
    places = [network_of(services[name]["pids"][0]) for name in ("actor", "engine-0", "bus")]
    assert places == [network_of(holder.pid) for holder in (*holders, holders[0])]
    drivers.finish()
    assert_each_prompt_trained_once("run", prompts_a_step=2, staleness=1)
    assert column("run", "train/logprob_gap")[1] < 1e-4
