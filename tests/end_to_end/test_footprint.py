import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "apps" / "train_llm.py"

# Prints what the script imported and each use of the network, which it also blocks.
WATCHER = """
import atexit, runpy, socket, sys

def watch(event, args):
    addressed = event in ("socket.bind", "socket.connect", "socket.sendto") and args[0].family != socket.AF_UNIX
    if addressed or event in ("socket.getaddrinfo", "socket.gethostbyname"):
        print("NETWORK", event, args)
        raise OSError("no network")

sys.addaudithook(watch)
atexit.register(lambda: print(*(f"imported:{name}" for name in list(sys.modules))))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def watched(flags, **environment):
    command = [sys.executable, "-c", WATCHER, SCRIPT, *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_footprint_of_help_has_no_heavy_library():
    words = set(watched("--help").split())
    assert {"--hf-checkpoint", "imported:relax_app"} <= words
    assert not words & {f"imported:{name}" for name in ("torch", "transformers", "datasets", "pyarrow", "sympy")}


def test_footprint_of_an_embedded_run_has_no_ray_and_no_network(job):
    Path("installed/ray").mkdir(parents=True)
    Path("installed/ray/__init__.py").touch()  # So that an optional import would succeed, and show.
    output = watched("--config job.yaml --save run --save-hf out", PYTHONPATH="installed")
    assert "imported:torch" in output.split()
    assert "imported:ray" not in output.split()
    assert [line for line in output.splitlines() if line.startswith("NETWORK")] == []
