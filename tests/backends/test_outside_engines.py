"""Real SGLang servers that join and leave a run on Ray by their URLs."""

import json
import signal
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from end_to_end.jobs import column
from on_ray.drivers import assert_each_prompt_trained_once, resource, status
from relax_backends.sglang.api import call_blocking
from sglang_servers import forking_python, shared_deployment, shared_url, stop_shared

pytestmark = [pytest.mark.backends, pytest.mark.ray]


def api(path, body=None):
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    request = Request(f"{status('run')['url']}/rollout/{path}", data, headers)
    with build_opener(ProxyHandler({})).open(request, timeout=60) as reply:
        return json.load(reply)


def test_outside_server_joins_leaves_and_may_vanish(drivers, tiny_model, tmp_path):
    def scale(direction, url):
        path = f"scale_{direction}/" + api(f"scale_{direction}", {"engine_urls": [url]})["request_id"]
        drivers.until(lambda: api(path)["status"] in ("ACTIVE", "COMPLETED", "FAILED"))
        return api(path)

    def serves(name):
        drivers.until(lambda: status("run")["services"].get(name, {}).get("finished", 0) >= 8)

    stop_shared()
    python = forking_python(tmp_path)
    drivers.start(
        f"--config job.yaml --rollout-backend sglang --sglang-python {python} {resource()} --fully-async "
        "--num-rollout 9999 --max-restarts 0 --save run"
    )
    # It has the run's shape, and other weights.
    stranger, url = shared_url(tiny_model(num_hidden_layers=1)), shared_url(tiny_model(seed=1))
    drivers.until(lambda: status("run").get("version"))

    refused = scale("out", stranger)
    assert refused["status"] == "FAILED"
    assert "another model: its num_hidden_layers is 1" in refused["error"]
    assert scale("out", url)["status"] == "ACTIVE"
    serves("engine-2")
    assert scale("in", url)["status"] == "COMPLETED"
    body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
    assert call_blocking(url, "/generate", body, timeout=60)["output_ids"]

    assert scale("out", url)["status"] == "ACTIVE"
    serves("engine-3")
    shared_deployment(tiny_model(seed=1)).stop(keep_logs=False)
    drivers.until(lambda: len(api("engines")["engines"]) == 1)
    version = status("run")["version"]
    drivers.until(lambda: status("run")["version"] > version + 1)
    drivers.process.terminate()
    assert "is dropped" in drivers.finish(128 + signal.SIGTERM)
    stop_shared()
    assert_each_prompt_trained_once("run", prompts_a_step=2, staleness=0)
    assert max(column("run", "train/logprob_gap").values()) < 1e-3
