"""`--fine-tune`: a new run from another's checkpoint."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from end_to_end.jobs import (
    assert_refused,
    checkpoint_file,
    column,
    contents,
    seeded_metrics,
    succeeded,
    weights,
    write_rows,
)
from end_to_end.test_multimodal import media_job
from relax_app.layering import compose
from relax_app.sweep import LlmSweep
from runkit import EVALUATIONS, Layer, read_config, read_metrics, sample_steps
from runkit.sweep import runs_of

HELDOUT = "--eval-prompt-data heldout heldout.jsonl"
KL = "--kl-loss-coef 0.1 --kl-loss-type k3"
LORA = "--lora-rank 2 --lr 3e-2"


def exported_logits(job, run, flags=""):
    """What transformers computes with a checkpoint's weights."""
    merged = "--lora-export merged" * bool(read_config(f"{run}/config.yaml").values["lora_rank"])
    job.load(f"{run} --export-only {merged} {flags} --save-hf out --overwrite")
    return AutoModelForCausalLM.from_pretrained("out")(torch.arange(8)[None]).logits


def test_fine_tune_is_a_new_run_from_the_checkpoints_weights(job):
    job.run("--num-rollout 3 --save-interval 1 --lr 1e-2 --save source")
    job.load("source --export-only --checkpoint 2 --save-hf exported")
    flags, before = f"{KL} {HELDOUT} --advantage-estimator ppo --seed 5", contents("source")
    job.run(f"{flags} --hf-checkpoint exported --save by-hand")
    job.run(f"{flags} --fine-tune source --checkpoint 2 --save tuned")
    job.run(f"{flags} --fine-tune source/checkpoints/step-000002 --save by-path")
    succeeded(job.command("--config tuned/config.yaml --save repeated"))
    for run in ("tuned", "by-path", "repeated"):
        assert (weights(run), seeded_metrics(run)) == (weights("by-hand"), seeded_metrics("by-hand"))
    assert contents("source") == before


@pytest.mark.parametrize(
    ("stages", "parts"),
    [
        (["", ""], ["model"]),
        (["", LORA], ["model"]),
        ([LORA, ""], ["adapter"]),
        ([LORA, "--lora-rank 0"], ["model"]),
        ([LORA, "--lora-rank 4"], ["model"]),
        ([f"{LORA} --lora-target-modules v_proj", "--lora-target-modules o_proj --lora-rank 2"], ["model"]),
        (["", LORA, ""], ["adapter", "model"]),
        ([LORA, LORA, "--lora-rank 0"], ["model"]),
    ],
)
def test_fine_tune_chains_start_where_the_source_ended_and_outlive_it(job, stages, parts):
    for number, flags in enumerate(stages[:-1]):
        job.run(f"{flags} {f'--fine-tune stage{number - 1}' * bool(number)} --save stage{number}")
    source = f"stage{len(stages) - 2}"
    expected = exported_logits(job, source)
    job.run(f"{stages[-1]} {KL} {HELDOUT} --fine-tune {source} --lr 0 --num-rollout 1 --save run")
    assert sorted(part.name for part in Path("run/start").iterdir()) == parts
    assert column("run", "train/kl")[1] < 1e-9

    for folder in Path().glob("stage*"):
        shutil.rmtree(folder)
    Path("run").rename("moved")
    torch.testing.assert_close(exported_logits(job, "moved"), expected, atol=1e-5, rtol=0)
    job.load("moved --num-rollout 3 --lr 3e-2 --save branch")
    job.load("moved --num-rollout 3 --lr 3e-2")
    assert weights("moved") == weights("branch")
    shutil.rmtree("moved")
    assert column("branch", "train/kl")[3] > 1e-7
    assert json.loads(job.load("branch --eval-only").out)["eval/heldout"] == column("branch", "eval/heldout")[3]


@pytest.mark.parametrize("lora", ["", "--lora-rank 2"])
def test_fine_tune_from_sft_through_dpo_to_rl(job, tiny_model, lora):
    write_rows("pairs.jsonl", [{"prompt": f"n{n}?", "chosen": "abab", "rejected": f"{n}x"} for n in range(4)])
    flags = f"--prompt-data pairs.jsonl --rollout-batch-size 2 --lr 3e-2 {HELDOUT} --rollout-max-response-len 4"
    flags += " --custom-rm-path my_rewards.py:varied"
    succeeded(job.command(f"--loss-type sft --hf-checkpoint {tiny_model()} {lora} {flags} --save sft"))
    succeeded(job.command(f"--loss-type dpo --fine-tune sft {flags} --save dpo"))
    job.run(f"{KL} {HELDOUT} --fine-tune dpo --save rl")
    # The loss is log 2 only while the policy equals the reference.
    assert column("dpo", "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    sft, dpo, rl = (column(run, "eval/heldout") for run in ("sft", "dpo", "rl"))
    assert (sft[0] != sft[2] == dpo[0], dpo[2] == rl[0], column("rl", "train/kl")[1] < 1e-9) == (True, True, True)
    assert sample_steps(Path("dpo"), EVALUATIONS) == [0, 2]


def test_fine_tune_exports_a_whole_model_unless_an_adapter_fits_the_base(job, tiny_model):
    job.run("--save full")
    job.run(f"{LORA} --save lora")
    job.run(f"{LORA} --fine-tune full --save on-full --save-hf whole")
    job.load("on-full --export-only --save-hf again")
    assert Path("whole/model.safetensors").read_bytes() == Path("again/model.safetensors").read_bytes()
    job.run("--fine-tune lora --save on-lora --save-hf adapter")
    assert json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(tiny_model())


def test_fine_tune_takes_the_model_and_its_template_but_no_other_setting(job):
    Path("own.jinja").write_text("{% for m in messages %}Q {{ m.content }}{% endfor %} A")
    job.run("--chat-template own.jinja --rollout-stop-token-ids 7 --weight-decay 0.5 --save source")
    assert_refused(job.command("--fine-tune source"), "prompt_data")
    data = "--prompt-data train.jsonl --custom-rm-path my_rewards.py:varied --rollout-max-response-len 2"
    command = f"--fine-tune source {data} --num-rollout 1 --load run --save run"
    assert "Start: step 2 of source" in succeeded(job.command(f"{command} --dry-run")).out
    assert not Path("run").exists()
    succeeded(job.command(command))
    settings = read_config("run/config.yaml").values
    assert (7 in settings["rollout_stop_token_ids"], settings["weight_decay"]) == (True, 0)
    assert json.loads(Path("run/samples/1.jsonl").read_text().splitlines()[0])["prompt"].startswith("Q ")

    shutil.rmtree("source")
    succeeded(job.command(f"{command} --num-rollout 2"))
    assert [row["step"] for row in read_metrics("run")] == [1, 2]


def test_fine_tune_trains_and_resumes_encoders_that_the_source_froze(job):
    flags = media_job("smolvlm")
    job.run(f"{flags} --freeze-encoders --num-rollout 1 --save source")
    job.run(f"{flags} --fine-tune source --num-rollout 1 --save run")
    job.load("run --num-rollout 2")
    assert load_file(checkpoint_file("run")).keys() > load_file(checkpoint_file("source")).keys()


def test_fine_tune_mistakes_are_refused_and_change_nothing(job, tiny_model):
    job.run("--save runs/source")
    job.run("--fine-tune runs/source --save run")
    Path("mine/start/model").mkdir(parents=True)
    Path("mine/start/model/notes.txt").write_text("mine")
    before = contents(".")
    for flags, cause in {
        "--fine-tune nowhere": "not a run folder",
        "--fine-tune runs/source --checkpoint 1": "available: 2",
        "--fine-tune runs/source --checkpoint best": "evaluated",
        "--fine-tune runs/source --checkpoint 2 --save-hf out": "--fine-tune-checkpoint",
        "--fine-tune runs/source/checkpoints/step-000002 --checkpoint 1": "two checkpoints",
        f"--fine-tune runs/source --hf-checkpoint {tiny_model(seed=1)}": "another model",
        f"--fine-tune run --hf-checkpoint {tiny_model(seed=1)}": "takes no other",
        "--fine-tune runs/source --save runs/source --overwrite": "another folder",
        "--fine-tune runs/source --save runs --overwrite": "another folder",
        "--fine-tune runs/source --save mine --overwrite": "notes.txt",
        "--fine-tune runs/source --save run --overwrite --prompt-data absent.jsonl": "absent.jsonl",
        "--fine-tune run --save-hf run/start/model --overwrite": "began from",
        "--fine-tune run --load runs/source": "starts a new run",
        f"--fine-tune run --eval-only {HELDOUT}": "--load run",
        "--fine-tune-checkpoint 2": "needs --fine-tune",
    }.items():
        assert_refused(job.attempt(flags), cause)
    assert contents(".") == before

    job.run("--save run --overwrite")
    assert not Path("run/start").exists()


@pytest.mark.parametrize(("version", "run"), [("1", "llm-ppo"), ("1", "llm-lora"), ("2", "llm-lora")])
def test_fine_tune_takes_released_checkpoints(job, version, run):
    formats = Path(__file__).parents[1] / "released/formats"
    shutil.copytree(formats / "1/model", "model")
    shutil.copytree(formats / version / run, run)
    job.run(f"--fine-tune {run} --hf-checkpoint model --lr 0 --num-rollout 1 --save run")
    torch.testing.assert_close(load_file(checkpoint_file("run")), load_file(checkpoint_file(run)), atol=0, rtol=0)


def test_fine_tune_in_a_sweep_which_outlives_the_source(job):
    job.run(f"{LORA} --save-interval 1 --save source")
    grid = {"fine_tune": ["source/checkpoints/step-000001", "source"]}
    arms = runs_of(LlmSweep(), compose(Path("job.yaml"), Layer({"grid": grid}, "flags")))
    assert [run.config.fine_tune_checkpoint for run in arms] == ["1", "last"]
    job.run("--fine-tune source --seed 1 --num-rollout 1 --save alone")
    job.run("--fine-tune source --seeds 1 --num-rollout 1 --save sweep")
    assert weights("sweep/runs/seed-1") == weights("alone")
    assert_refused(job.attempt("--fine-tune sweep"), "holds a sweep")
    shutil.rmtree("source")
    assert "0 of 1 runs to do" in job.load("sweep").log
    succeeded(job.command("report sweep"))
