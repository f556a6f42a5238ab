"""Real SGLang servers that outlive a test, since each takes half a minute to start."""

import atexit
import json
import os
import shutil
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from relax_backends import EngineConfig, ModelConfig, inspect_model
from relax_backends.sglang import deployment
from relax_backends.sglang.config import SglangConfig
from relax_backends.sglang.engine import SglangEngine
from relax_backends.sglang.servers import Servers
from tiny_models import CONTEXT, shared_reference

SGLANG_PYTHON = os.environ.get("SGLANG_PYTHON", str(Path(__file__).parents[1] / ".backends/sglang/bin/python"))
TIMEOUT = 300
SPLIT = ("prefill", "decode")

_RUNNING = {}


@cache
def spec_of(folder):
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu", dtype="float32"))


def sglang_config(**settings):
    return SglangConfig(**{"rollout_backend": "sglang", "sglang_python": SGLANG_PYTHON, **settings})


def shared_deployment(folder, kinds=("regular",)):
    """Servers for models of the folder's shape, with whatever weights the last test left.

    Qwen3 gets two tensor-parallel ranks. A context shorter than the usual one is for the engine alone to keep.
    """
    shape = json.loads((Path(folder) / "config.json").read_text())
    if "max_position_embeddings" in shape:
        shape["max_position_embeddings"] = max(shape["max_position_embeddings"], CONTEXT)
    key = json.dumps([shape, kinds], sort_keys=True)
    if key not in _RUNNING:
        copy = Path(shutil.copytree(folder, tempfile.mkdtemp(), dirs_exist_ok=True))
        atexit.register(shutil.rmtree, copy)
        (copy / "config.json").write_text(json.dumps(shape))
        ranks = 2 if shape["model_type"] == "qwen3" else 1
        config = sglang_config(
            sglang_engine_kinds=kinds, rollout_num_gpus_per_engine=ranks, sglang_open_ports=kinds == SPLIT
        )
        engine = EngineConfig(max_running_requests=64, kv_cache_gib=0.01)
        _RUNNING[key] = deployment.launch(
            spec_of(copy), config, engine, timeout=TIMEOUT, sleeps=True, threads=1, longest=None
        )
    return _RUNNING[key]


@atexit.register
def stop_shared():
    """Together they hold about 9 GB."""
    while _RUNNING:
        _RUNNING.popitem()[1].stop(keep_logs=False)


def shared_url(folder):
    return shared_deployment(folder).front


async def shared_engine(folder, kinds=("regular",)):
    """An engine on shared servers, which have the folder's weights as version 0. Close it when done."""
    if len(kinds) == 1:
        engine = SglangEngine.attach(spec_of(folder), shared_url(folder), timeout=TIMEOUT)
    else:
        borrowed = replace(shared_deployment(folder, kinds), processes=[], folder=None)
        engine = SglangEngine(spec_of(folder), Servers(borrowed, TIMEOUT))
    await engine.update_weights(0, shared_reference(folder).named_parameters())
    return engine
