import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Mistral3ForConditionalGeneration

from end_to_end.jobs import assert_refused, checkpoint_file, column, contents
from runkit import Checkpoints
from tiny_models import EOS_ID
from tiny_wrappers import save_tiny_wrapper


def holds_step(folder, run, step):
    exported = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    return all(torch.equal(exported[name], saved) for name, saved in load_file(checkpoint_file(run, step)).items())


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_export_of_the_last_step_loads_in_transformers(job, tiny_model, family):
    job.run(f"--hf-checkpoint {tiny_model(family)} --save run --save-hf out")
    assert holds_step("out", "run", 2)
    assert not holds_step(tiny_model(family), "run", 2)
    assert AutoTokenizer.from_pretrained("out").chat_template


def test_export_of_a_run_on_a_wrapper_loads_as_that_class(job):
    save_tiny_wrapper(Path("model"), "mistral3")
    job.run("--hf-checkpoint model --num-rollout 1 --save run --save-hf out")
    assert column("run", "train/logprob_gap")[1] < 1e-4
    exported = dict(Mistral3ForConditionalGeneration.from_pretrained("out").named_parameters())
    torch.testing.assert_close(exported, load_file(checkpoint_file("run")), atol=0, rtol=0)


def test_export_of_the_best_step_survives_pruning(job):
    Path("peak.py").write_text(
        "scores = iter([0, 1, 5, 2, 3])\n"
        "async def reward(sample):\n"
        "    return next(scores) if sample.source == 'heldout' else sample.trajectory_id\n"
    )
    job.run(
        "--custom-rm-path peak.py:reward --eval-prompt-data heldout heldout.jsonl --eval-max-prompts 1 "
        "--eval-interval 1 --num-rollout 4 --keep-checkpoints 1 --checkpoint best --save run --save-hf out"
    )
    assert Checkpoints("run").steps() == [2, 4]
    assert holds_step("out", "run", 2)


def test_export_of_a_step_works_during_and_after_the_run(job):
    job.run("--num-rollout 3 --checkpoint 1 --save run --save-hf during")
    job.load("run --export-only --checkpoint 1 --save-hf after")
    assert holds_step("during", "run", 1)
    assert holds_step("after", "run", 1)
    assert "step 3" in job.load("run --export-only --save-hf later --dry-run").out
    for flags in ("--export-only", "--num-rollout 4"):
        assert_refused(job.command(f"--load run {flags} --checkpoint 2 --save-hf later"), "available: 1, 3")
    assert Checkpoints("run").steps() == [1, 3]
    assert not Path("later").exists()


def test_export_replaces_only_that_of_the_run_being_continued(job):
    job.run("--save run --save-hf out")
    shutil.copytree("run", "other/run")
    before = contents("out")
    for flags in ("other/run --num-rollout 3", "run --save fork --num-rollout 3", "run --export-only"):
        assert_refused(job.command(f"--load {flags} --save-hf out"), "--overwrite")
    assert contents("out") == before
    job.load("run --num-rollout 3 --save-hf out")
    assert holds_step("out", "run", 3)


def test_export_with_overwrite_leaves_no_earlier_weights(job):
    Path("out").mkdir()
    for name in ("model-00001-of-00002.safetensors", "model.safetensors.index.json", "README.md"):
        Path("out", name).write_text("{}")
    job.run("--save run --save-hf out --overwrite")
    assert [path.name for path in Path("out").glob("model*")] == ["model.safetensors"]
    assert Path("out/README.md").exists()


def test_export_spares_the_users_files_that_only_have_a_models_names(job):
    Path("project").mkdir()
    for name in ("config.json", "vocab.txt"):
        Path("project", name).write_text("{}")
    assert_refused(job.attempt("--save-hf project --overwrite"), "holds no model", "config.json")


def test_export_never_replaces_the_base_model(job, tiny_model):
    shutil.copytree(tiny_model(), "base")
    assert_refused(job.attempt("--hf-checkpoint base --save-hf base --overwrite"), "save_hf", "Choose another")


def test_export_with_overwrite_leaves_nothing_of_the_old_model_and_all_else(job):
    old = {
        "special_tokens_map.json": '{"eos_token": "<|start|>"}',
        "added_tokens.json": '{"<old>": 98}',
        "chat_template.json": '{"chat_template": "old"}',
        "additional_chat_templates/tool_use.jinja": "old",
        "model.safetensors.index.json": '{"weight_map": {"a": "odd-name.safetensors"}}',
        **dict.fromkeys(["odd-name.safetensors", "adapter_model.bin", "tokenizer.model", "merges.txt"], ""),
        **dict.fromkeys(["preprocessor_config.json", "processor_config.json", "adapter_config.json"], "{}"),
    }
    mine = ["README.md", "params.json", "tokenizer_notes.txt", "model_probe.safetensors", "evals/config.json"]
    for name, text in (old | dict.fromkeys(mine, "mine")).items():
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text(text)
    job.run("--save run --save-hf out --overwrite")
    assert [name for name in old if Path("out", name).exists()] == []
    assert {Path("out", name).read_text() for name in mine} == {"mine"}
    assert AutoTokenizer.from_pretrained("out").eos_token_id == EOS_ID


def test_export_only_takes_a_dtype_and_has_the_runs_stop_tokens(job):
    job.run("--rollout-stop-token-ids 9 --save run")
    job.load("run --export-only --dtype bfloat16 --save-hf out")
    model = AutoModelForCausalLM.from_pretrained("out")
    assert (model.dtype, model.generation_config.eos_token_id) == (torch.bfloat16, [EOS_ID, 9])
    saved = {name: weight.bfloat16() for name, weight in load_file(checkpoint_file("run")).items()}
    torch.testing.assert_close(load_file("out/model.safetensors"), saved, atol=0, rtol=0)
