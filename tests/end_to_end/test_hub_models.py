"""Models given by their Hugging Face name, served by a mock hub."""

import json
import shutil
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api
from transformers import AutoModelForCausalLM

from end_to_end.jobs import assert_refused, column, weights
from mock_hub import MockHub
from relax_backends import ModelConfig, Models, Policy, export_bytes, inspect_model
from relax_core import InputError
from tiny_models import CHAT_TEMPLATE
from tiny_quantised import save_quantised, tensors_in

NAME = "owner/model"


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    server = MockHub()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    server.folder = shutil.copytree(tiny_model(), tmp_path / "published")
    (server.folder / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    server.commit = server.push(NAME, server.folder)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def inspect(name=NAME):
    return inspect_model(ModelConfig(hf_checkpoint=name, device="cpu"))


@pytest.mark.parametrize("also", [set(), {"tree"}], ids=["listed", "unlisted"])
@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "tokenizer_config.json"])
def test_hub_a_failed_download_is_an_error_and_stays_one_offline(hub, monkeypatch, name, also):
    hub.failing = {name, *also}
    with pytest.raises(InputError, match=f"Cannot download {name}"):
        inspect()
    with monkeypatch.context() as patched:
        patched.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(InputError, match="Cannot download"):
            inspect()
    hub.failing = also
    spec = inspect()
    assert (spec.stop_token_ids, spec.tokenizer.chat_template) == ({0, 7}, CHAT_TEMPLATE)
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.parametrize("failing", [set(), {"tree"}], ids=["listed", "unlisted"])
def test_hub_a_model_may_lack_a_generation_config(hub, failing):
    (hub.folder / "generation_config.json").unlink()
    hub.push(NAME, hub.folder)
    hub.failing = failing
    assert inspect().stop_token_ids == {0}


@pytest.mark.parametrize("keeps_records", [True, False], ids=["our cache", "only the files"])
def test_hub_a_cached_model_trains_and_exports_offline(hub, job, monkeypatch, keeps_records):
    Policy(inspect())
    for records in () if keeps_records else ("trees", ".no_exist"):
        shutil.rmtree(Path(constants.HF_HUB_CACHE, "models--owner--model", records), ignore_errors=True)
    moved = Path(constants.HF_HUB_CACHE).rename(Path(constants.HF_HUB_CACHE).with_name("moved"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(moved))  # The client remembers lists by their path.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    job.run(f"--hf-checkpoint {NAME} --save run --save-hf out")
    assert AutoModelForCausalLM.from_pretrained("out").generation_config.eos_token_id == [0, 7]


def test_hub_a_resumed_run_keeps_the_revision_that_it_began_with(hub, job, tiny_model):
    job.run(f"--hf-checkpoint {NAME} --lora-rank 2 --num-rollout 3 --save unbroken")
    job.run(f"--hf-checkpoint {NAME} --lora-rank 2 --num-rollout 1 --save run")
    newer = hub.push(NAME, tiny_model(seed=1))
    assert_refused(job.command(f"--load run --num-rollout 2 --hf-checkpoint {NAME}@{newer}"), hub.commit)
    job.load("run --num-rollout 2")
    job.load(f"run --num-rollout 3 --hf-checkpoint {NAME} --save-hf out")
    assert weights("run") == weights("unbroken")
    stated = json.loads(Path("out/adapter_config.json").read_text())
    assert (stated["base_model_name_or_path"], stated["revision"]) == (NAME, hub.commit)


def test_hub_an_adapter_keeps_its_bases_revision_too(hub, job, tiny_model):
    job.run(f"--hf-checkpoint {NAME} --lora-rank 2 --num-rollout 1 --save first --save-hf adapter")
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"revision": None}))
    hub.push("owner/adapter", "adapter")
    job.run("--hf-checkpoint owner/adapter --num-rollout 1 --save run")
    hub.push(NAME, tiny_model(seed=1))
    job.load("run --num-rollout 2 --save-hf out")
    assert json.loads(Path("out/adapter_config.json").read_text())["revision"] == hub.commit


def test_hub_a_run_of_the_first_release_knows_its_model_by_name(hub):
    Models(policy=inspect()).require_same({"model": NAME}, Path("run"))
    with pytest.raises(InputError, match="another model"):
        Models(policy=inspect()).require_same({"model": "owner/other"}, Path("run"))


def test_hub_an_fp8_model_is_sized_before_its_download_and_trains_as_its_twin(hub, job, tiny_model, tmp_path):
    quantised, twin = save_quantised(tiny_model("qwen3_moe"), tmp_path, "blocks")
    hub.push(NAME, quantised)
    planned = export_bytes(inspect())
    assert not any(name.endswith(".safetensors") for name in hub.downloaded)
    assert_refused(job.attempt(f"--hf-checkpoint {NAME} --rollout-backend sglang"), "in fp8")
    job.run(f"--hf-checkpoint {NAME} --save run --save-hf out")
    job.run(f"--hf-checkpoint {twin} --save twin-run")
    assert weights("run") == weights("twin-run")
    assert min(column("run", "train/grad_norm").values()) > 0
    assert 1 <= planned / sum(tensor.nbytes for tensor in tensors_in(Path("out")).values()) < 2
