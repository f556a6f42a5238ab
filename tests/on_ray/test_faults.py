import json
import os
import re
import shutil
import signal
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import pytest

from end_to_end.jobs import assert_refused
from listeners import beyond_loopback
from on_ray.drivers import assert_each_prompt_trained_once, resource, status
from runkit import Checkpoints, read_samples

SABOTAGE = "--plugins saboteur.py --on-unhealthy saboteur.py:note --save run"


@pytest.fixture(autouse=True)
def _saboteur(job):
    shutil.copy(Path(__file__).with_name("saboteur.py"), "saboteur.py")


def engines():
    return [name for name in status("run").get("services", {}) if name.startswith("engine")]


def unhealthy():
    return Path("unhealthy").read_text().split() if Path("unhealthy").exists() else []


def assert_only_guarded_ports_are_open(processes):
    """Each Serve replica has one open port, which rejects a call without Ray's token."""
    import grpc

    opened = beyond_loopback(processes)
    assert {name[:14] for name, _, _ in opened} == {"ray::ServeRepl"}
    for _, _, port in opened:
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        with channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=60)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def error_of(log):
    assert "Traceback" not in log
    return log.rpartition("error: ")[2]


@pytest.mark.ray
def test_run_survives_the_loss_of_everything_in_turn(job, drivers):
    def trains_on():
        """Wait until every service is up, and then for two more steps."""

        def all_up():
            return engines() and all(service["state"] == "up" for service in status("run")["services"].values())

        drivers.until(all_up)
        version = status("run")["version"]
        drivers.until(lambda: status("run")["version"] > version + 1 and all_up())

    def suffers(name, harm):
        before, victims = unhealthy(), status("run")["services"][name]["pids"]
        harm(victims[-1])
        drivers.until(lambda: unhealthy() != before and len(status("run")["restarts"]) > len(before))
        trains_on()
        assert unhealthy() == [*before, name]
        assert not any(map(psutil.pid_exists, victims))

    def scale(direction, count):
        body, headers = json.dumps({"num_replicas": count}).encode(), {"Content-Type": "application/json"}
        request = Request(f"{status('run')['url']}/rollout/scale_{direction}", body, headers)
        build_opener(ProxyHandler({})).open(request, timeout=60).close()
        drivers.until(lambda: len(engines()) == count)
        trains_on()

    flags = (
        f"--config job.yaml {SABOTAGE} --fully-async {resource(ranks=2)} --max-staleness 1 --kl-loss-coef 0.1 "
        "--global-batch-size 4 --custom-rm-path saboteur.py:slow_reward --lr 1e-5 --save-interval 3 "
        "--keep-checkpoints 2 --max-restarts 8 --heartbeat-timeout 15"
    )
    drivers.start(f"{flags} --num-rollout 100000")
    trains_on()
    shown = job.command("status run").out
    assert all(word in shown for word in ("actor_fwd", "engine-0", "Groups on the bus", "Scaling API"))
    assert_only_guarded_ports_are_open(drivers.descendants())

    for role in ("advantages", "reference", "actor_fwd", "rollout"):
        suffers(role, lambda pid: os.kill(pid, signal.SIGKILL))
    engine = status("run")["services"]["engine-0"]["pids"]
    suffers("actor", lambda pid: os.kill(pid, signal.SIGKILL))
    assert status("run")["services"]["engine-0"]["pids"] == engine
    suffers("engine-0", lambda _: Path("die-in-sync").touch())
    suffers("engine-1", lambda pid: os.kill(pid, signal.SIGSTOP))
    scale("out", 3)
    scale("in", 1)

    drivers.process.kill()
    drivers.finish(-signal.SIGKILL)
    drivers.expect_none_left()
    drivers.start(f"--load run --num-rollout {Checkpoints('run').steps()[-1] + 3} {resource(ranks=1)}")
    drivers.finish()
    drivers.expect_none_left()
    assert_each_prompt_trained_once("run", prompts_a_step=2, staleness=1)


@pytest.mark.ray
def test_prompt_that_crashes_two_engines_is_set_aside_and_a_hang_up_saves(drivers):
    Path("poisoned-group").write_text("3")
    drivers.start(f"--config job.yaml {SABOTAGE} {resource()} --num-rollout 100000 --save-interval 100000")
    drivers.until(lambda: status("run").get("version", 0) > 3)
    assert_only_guarded_ports_are_open(drivers.descendants())
    os.killpg(drivers.fork_servers.real_pid(drivers.process.pid), signal.SIGHUP)  # As a terminal that is closed does.
    drivers.finish(129)
    drivers.expect_none_left()
    assert Checkpoints("run").steps()[-1] > 3
    assert unhealthy() == ["engine-0", "engine-1"]
    assert {row["group"] for row in read_samples("run", 2) if row["status"] == "failed"} == {3}


@pytest.mark.ray
@pytest.mark.parametrize(
    ("flags", "cue", "code", "said"),
    [
        ("--ray-address 127.0.0.1:1", None, 2, ["127.0.0.1:1", "ray"]),
        ("""--resource '{"actor": [1, 4096], "rollout": [1, 0]}' --device auto""", None, 2, ["asks for 4096 GPUs"]),
        ("--plugins slow.py --service-start-timeout 20", None, 1, ["20 s", "--service-start-timeout"]),
        ("--max-restarts 0", "die-in-sync", 1, ["engine-0", "--max-restarts", "out of memory"]),
        ("--max-restarts 0 --sync-timeout 5", "stall-in-sync", 1, ["engine-0", " 5 s", "--load"]),
        ("--bus-timeout 3 --custom-rm-path saboteur.py:stuck_reward", None, 1, ["no new group", "--bus-timeout"]),
    ],
    ids=["no cluster", "too few GPUs", "slow start", "crashed engine", "sync time-out", "empty bus"],
)
def test_hopeless_run_ends_with_its_cause(drivers, flags, cue, code, said):
    Path("slow.py").write_text("import sys, time\nif 'train_llm' not in sys.argv[0]:\n    time.sleep(1000)\n")
    if cue:
        Path(cue).touch()
    message = error_of(log := drivers.run(f"{SABOTAGE} {resource()} {flags}", code))
    if cue == "stall-in-sync" or "stuck_reward" in flags:
        assert "the driver waits for" in log
        assert re.search(r"(update_weights|stuck_reward) \(.*saboteur.py:\d+\)", log), log
    assert all(words in message for words in said), message
    assert Path("run").exists() == (code == 1)


@pytest.mark.ray
def test_hang_ends_with_who_waits_for_whom_and_their_stacks(drivers):
    drivers.start(f"--config job.yaml {SABOTAGE} {resource(ranks=2)} --hang-timeout 10 --num-rollout 100000")
    drivers.until(lambda: status("run").get("version"))
    Path("stall-in-rank-1").touch()
    log = drivers.finish(1)
    drivers.expect_none_left()
    assert "no progress for 10 s" in error_of(log)
    assert re.search(r"the driver waits for (actor, )?actor-1: publish \d+", log), log
    assert "stuck_in_a_kernel" in log.partition("Stacks of actor-1:")[2].partition("Stacks of")[0], log


def test_open_address_needs_a_token(job, monkeypatch):
    monkeypatch.delenv("RELAX_TOKEN", raising=False)
    flags = '--resource {"actor":[1,0],"rollout":[1,0]} --service-host 192.0.2.1 --dry-run'
    assert_refused(job.attempt(flags), "service_host", "RELAX_TOKEN")
    monkeypatch.setenv("RELAX_TOKEN", "secret")
    assert "1 engine(s) on CPU, 1 trainer rank(s) on CPU" in job.run(flags).out
