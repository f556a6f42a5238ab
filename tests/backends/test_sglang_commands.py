"""What would be started, and which settings are refused. No server runs here."""

import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError

from relax_backends import EngineConfig
from relax_backends.sglang.commands import Commands, flags
from relax_core import InputError
from sglang_servers import sglang_config, spec_of
from tiny_models import CONTEXT


@pytest.fixture
def commands(tiny_model, tmp_path):
    def make(device="cpu", *, engine=None, sleeps=False, longest=None, environment=None, **settings):
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        return Commands(
            spec=replace(spec_of(tiny_model()), device=torch.device(device), dtype=dtype),
            config=sglang_config(**settings),
            engine=engine or EngineConfig(),
            sleeps=sleeps,
            threads=3,
            longest=longest,
            environment=environment or {},
            folder=tmp_path,
            reserved_ports=ports,
        )

    with ExitStack() as ports:
        yield make


def options_of(command):
    options = {}
    for argument in command.arguments[3:]:
        if argument.startswith("--"):
            values = options.setdefault(argument[2:], [])
        else:
            values.append(argument)
    return {name: " ".join(values) for name, values in options.items()}


def test_commands_cpu_server_gets_only_the_cache_that_the_run_can_use(commands):
    (server,) = commands(engine=EngineConfig(max_running_requests=4), longest=100, sleeps=True).servers()
    options = options_of(server)
    assert (options["host"], options["device"], options["dtype"]) == ("127.0.0.1", "cpu", "float32")
    assert options["max-running-requests"] == "4"
    assert 400 <= int(options["max-total-tokens"]) < 420
    assert int(options["context-length"]) > CONTEXT
    assert "enable-memory-saver" not in options
    assert (server.environment["CUDA_VISIBLE_DEVICES"], server.environment["OMP_NUM_THREADS"]) == ("", "3")


def test_commands_servers_take_the_visible_gpus_in_order(commands):
    made = commands(
        "cuda",
        environment={"CUDA_VISIBLE_DEVICES": "7,6,5,4,3,2"},
        sglang_engine_kinds=("prefill", "placeholder", "decode"),
        rollout_num_gpus_per_engine=2,
    )
    prefill, decode = made.servers()
    assert [server.environment["CUDA_VISIBLE_DEVICES"] for server in (prefill, decode)] == ["7,6", "3,2"]
    assert [options_of(server)["disaggregation-mode"] for server in (prefill, decode)] == ["prefill", "decode"]
    assert (options_of(decode)["tp-size"], options_of(decode)["dtype"]) == ("2", "bfloat16")
    router = options_of(made.router([prefill.endpoint, decode.endpoint]))
    assert router["prefill"] == f"{prefill.endpoint.url} {options_of(prefill)['disaggregation-bootstrap-port']}"
    assert (router["decode"], router["pd-disaggregation"]) == (decode.endpoint.url, "")
    assert router["host"] == router["prometheus-host"] == "127.0.0.1"


def test_commands_count_gpus_when_none_or_too_few_are_named(commands):
    servers = commands("cuda", sglang_engine_kinds=("regular", "regular")).servers()
    assert [server.environment["CUDA_VISIBLE_DEVICES"] for server in servers] == ["0", "1"]
    with pytest.raises(InputError, match="needs 2 GPUs"):
        commands("cuda", environment={"CUDA_VISIBLE_DEVICES": "3"}, rollout_num_gpus_per_engine=2).servers()


def test_commands_shared_gpus_are_released_and_the_weights_kept_on_the_host(commands, tiny_model):
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    (own,) = commands("cuda", environment=environment).servers()
    (shared,) = commands("cuda", environment=environment, sleeps=True, engine=EngineConfig(kv_cache_gib=1)).servers()
    added = {"enable-memory-saver", "enable-weights-cpu-backup", "mem-fraction-static", "max-total-tokens"}
    assert options_of(shared).keys() - options_of(own).keys() == added
    assert int(options_of(shared)["max-total-tokens"]) == 2**31 // spec_of(tiny_model()).cache_bytes_per_token
    assert "PYTORCH_CUDA_ALLOC_CONF" in own.environment.keys() - shared.environment.keys()


def test_commands_options_win_over_defaults(commands):
    options = {"mem_fraction_static": 0.5, "sleep_on_idle": False, "enable_deterministic_inference": True}
    (server,) = commands("cuda", sleeps=True, sglang_options=options).servers()
    found = options_of(server)
    assert (found["mem-fraction-static"], found["enable-deterministic-inference"]) == ("0.5", "")
    assert "sleep-on-idle" not in found
    assert flags({"a_b": [1, "x"], "c": {"d": True}, "e": 0}) == ["--a-b", "1", "x", "--c", '{"d": true}', "--e", "0"]


def test_commands_keep_this_interpreters_settings_to_itself(commands):
    ours = {"PYTHONPATH": "ours", "PYTHONDONTWRITEBYTECODE": "1", "RANK": "3", "SGLANG_RETURN_ORIGINAL_LOGPROB": "1"}
    (server,) = commands(environment=ours | {"HF_HOME": "cache", "no_proxy": "nearby"}).servers()
    assert not ours.keys() & server.environment.keys()
    assert (server.environment["HF_HOME"], server.environment["no_proxy"]) == ("cache", "127.0.0.1,nearby")


@pytest.mark.parametrize(
    "name",
    ["port", "host", "model", "tp", "tp_size", "speculative_algorithm", "quantization", "kv_cache_dtype", "a-b", ""],
)
def test_config_refuses_an_option_by_name(name):
    with pytest.raises(ValidationError, match=f"sglang_options: {name} cannot be set"):
        sglang_config(sglang_options={name: 1})


def test_config_is_checked_without_torch():
    script = (
        "import sys; from relax_backends.sglang.config import SglangConfig as C; "
        "C(rollout_backend='sglang', sglang_options={'ep_size': 2}); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
