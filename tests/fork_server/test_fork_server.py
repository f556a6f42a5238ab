"""Other tests trust a forked interpreter to behave as a cold one."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fork server needs Linux")

DESCRIBE = """
import os, sys
print(__name__, sys.argv, sys.path, os.getcwd(), os.environ["COLOUR"], input(), os.read(int(sys.argv[1]), 9))
print("torch" in sys.modules, file=sys.stderr)
sys.exit(3)
"""
WAIT = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"


@pytest.mark.parametrize("program", [["-c", DESCRIBE], ["describe.py"], ["-P", "describe.py"], ["-m", "describe"]])
def test_fork_server_runs_a_command_as_a_cold_interpreter_does(warm_python, tmp_path, program):
    (tmp_path / "describe.py").write_text(DESCRIBE)

    def describe(**variables):
        with Path("/dev/zero").open() as file:
            command, environment = [sys.executable, *program, str(file.fileno())], os.environ | variables
            options = {"cwd": tmp_path, "input": "typed", "capture_output": True, "text": True}
            return subprocess.run(command, env=environment, pass_fds=[file.fileno()], **options)

    warm, cold = describe(COLOUR="red"), describe(COLOUR="red", HF_READ_AT_IMPORT="1")
    assert (warm.stderr, cold.stderr) == ("True\n", "False\n")
    assert (warm.returncode, warm.stdout) == (cold.returncode, cold.stdout)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("target", ["proxy", "fork"])
def test_fork_server_ends_a_fork_and_its_proxy_together(warm_python, target, number):
    with subprocess.Popen([sys.executable, "-c", WAIT], stdout=subprocess.PIPE) as proxy:
        fork = psutil.Process(int(proxy.stdout.readline()))
        assert fork.pid != proxy.pid
        {"proxy": proxy, "fork": fork}[target].send_signal(number)
        assert proxy.wait(60) == -number
        fork.wait(60)


def test_fork_server_imports_ray_with_each_clients_own_settings(warm_python):
    pytest.importorskip("ray")
    program = "import sys; print('ray' in sys.modules); import ray; print(ray._private.ray_constants.RAY_DEDUP_LOGS)"

    def output(**settings):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "TQ_"))}
        return subprocess.check_output([sys.executable, "-c", program], env=environment | settings, text=True).split()

    assert output(RAY_DEDUP_LOGS="0") == ["True", "False"]
    assert output() == ["False", "True"]
