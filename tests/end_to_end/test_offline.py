"""SFT and DPO from the command line, against transformers run on one sequence at a time."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from end_to_end.jobs import assert_refused, checkpoint_file, column, seeded_metrics, succeeded, weights, write_rows
from runkit import Checkpoints, read_samples
from tiny_models import load_reference, reference_log_probs
from tiny_multimodal import tiny_multimodal, write_image

RECIPES = Path(__file__).parents[2] / "recipes"
SYSTEM = "Answer each question briefly."
HELDOUT = "--eval-prompt-data heldout pairs-heldout.jsonl"


def pairs(numbers):
    return [{"prompt": f"n{n}?", "chosen": "ab" * (1 + n % 3), "rejected": f"{n}x", "label": n} for n in numbers]


@pytest.fixture
def offline(job, tiny_model):
    """Rewrites job.yaml as an offline job, to which --loss-type is added."""
    write_rows("pairs.jsonl", pairs(range(8)))
    write_rows("pairs-heldout.jsonl", pairs(range(8, 11)))
    settings = {"hf_checkpoint": str(tiny_model()), "device": "cpu", "prompt_data": "pairs.jsonl"}
    settings |= {"system_prompt": SYSTEM, "rollout_batch_size": 4, "num_rollout": 2, "lr": 1e-2}
    Path("job.yaml").write_text(json.dumps(settings))
    return job


def summed_log_prob(model, tokenizer, row, side):
    chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["prompt"]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reply = tokenizer.encode(row[side] + tokenizer.eos_token, add_special_tokens=False)
    return reference_log_probs(model, prompt + reply)[0][-len(reply) :].sum(), len(reply)


def reference_loss(loss_type, model, frozen, tokenizer, rows):
    if loss_type == "sft":
        sums, lengths = zip(*(summed_log_prob(model, tokenizer, row, "chosen") for row in rows), strict=True)
        return -sum(sums) / sum(lengths)

    def odds(of, row):
        return summed_log_prob(of, tokenizer, row, "chosen")[0] - summed_log_prob(of, tokenizer, row, "rejected")[0]

    return sum(-torch.sigmoid(0.1 * (odds(model, row) - odds(frozen, row).detach())).log() for row in rows) / len(rows)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gpt2"])
@pytest.mark.parametrize("loss_type", ["sft", "dpo"])
def test_losses_and_weights_equal_a_plain_loop(offline, tiny_model, loss_type, family):
    folder = tiny_model(family)
    offline.run(
        f"--loss-type {loss_type} --hf-checkpoint {folder} {HELDOUT} --rollout-shuffle false --optimizer sgd "
        "--clip-grad 0 --max-tokens-per-gpu 64 --save run"
    )
    model, frozen, tokenizer = load_reference(folder), load_reference(folder), AutoTokenizer.from_pretrained(folder)
    optimizer, losses = torch.optim.SGD(model.parameters(), 1e-2), {}
    for step, rows in enumerate([pairs(range(4)), pairs(range(4, 8))], start=1):
        optimizer.zero_grad()
        (loss := reference_loss(loss_type, model, frozen, tokenizer, rows)).backward()
        optimizer.step()
        losses[step] = loss.item()
    assert column("run", "train/loss") == pytest.approx(losses, rel=1e-4)
    held_out = reference_loss(loss_type, model, frozen, tokenizer, pairs(range(8, 11))).item()
    assert column("run", "eval/heldout/loss")[2] == pytest.approx(held_out, rel=1e-4)
    torch.testing.assert_close(load_file(checkpoint_file("run")), dict(model.named_parameters()), atol=1e-5, rtol=0)


@pytest.mark.parametrize("flags", ["--loss-type sft", "--loss-type dpo --lora-rank 4"])
def test_a_run_resumes_exactly_and_evaluates_alone_as_it_did_in_training(offline, flags):
    offline.run(f"{flags} {HELDOUT} --eval-interval 2 --num-rollout 5 --save whole")
    offline.run(f"{flags} {HELDOUT} --eval-interval 2 --save parts")
    offline.load("parts --num-rollout 5")
    assert (weights("parts"), seeded_metrics("parts")) == (weights("whole"), seeded_metrics("whole"))
    assert Checkpoints("parts").read(5)[1]["ledger"]["trained"] == 20
    losses = column("whole", "eval/heldout/loss")
    assert losses[5] < losses[0]
    offline.load("whole --eval-only --checkpoint best --save scored")
    assert column("scored", "eval/heldout/loss") == pytest.approx({min(losses, key=losses.get): min(losses.values())})
    assert "eval/heldout/loss" in Path("whole/report.html").read_text()


def test_dpo_begins_at_chance_and_learns_the_held_out_preferences(offline):
    log = offline.run(f"--loss-type dpo {HELDOUT} --num-rollout 4 --save run").log
    assert column("run", "eval/heldout/accuracy") == {0: 0.5, 4: 1}
    assert "8 pairs of up to" in log
    rows = read_samples("run", 1)
    assert [(row["side"], row["response"][:2] == "ab") for row in rows] == [("chosen", True), ("rejected", False)] * 4
    assert "rejected" in Path("run/report.html").read_text().partition("<tbody")[2]


def test_with_a_reward_the_evaluation_samples_from_the_trained_weights(offline):
    Path("starts.py").write_text("async def right(sample):\n    return float(sample.response.startswith('ab'))\n")
    write_rows("asked.jsonl", [{"prompt": "n20?", "label": 1}])
    scoring = "--custom-rm-path starts.py:right --rollout-max-response-len 8 --eval-prompt-data asked asked.jsonl"
    offline.run(f"--loss-type sft {scoring} --num-rollout 30 --save run")
    assert column("run", "eval/asked") == {0: 0, 30: 1}
    offline.load("run --eval-only --save scored")
    assert column("scored", "eval/asked") == {30: 1}
    assert not column("run", "eval/asked/loss") | column("scored", "eval/asked/loss")


def test_rows_added_to_a_finished_run_are_each_trained_once(offline):
    offline.run("--loss-type sft --rollout-batch-size 3 --num-epoch 1 --save run")
    write_rows("pairs.jsonl", pairs(range(14)))
    assert_refused(offline.command("--load run --allow-data-change --loss-type dpo"), "with --fine-tune run")
    offline.load("run --allow-data-change")
    assert sorted(row["row"] for step in (4, 5) for row in read_samples("run", step)) == list(range(9, 15))


def test_a_conversation_with_images_trains(offline):
    chat = [("user", "<image>One?"), ("assistant", "a"), ("user", "<image>Two?"), ("assistant", "b")]
    images = [str(write_image(Path(f"{n}.png"), seed=n)) for n in range(2)]
    write_rows("chats.jsonl", [{"messages": [{"role": r, "content": c} for r, c in chat], "images": images}])
    offline.run(f"--loss-type sft --hf-checkpoint {tiny_multimodal('qwen3_vl')} --prompt-data chats.jsonl --save run")
    losses = column("run", "train/loss")
    assert losses[2] < losses[1]
    assert column("run", "rollout/response_length")[1] == 4


def test_defaults_follow_the_loss_and_the_batch_follows_global_batch_size(offline, tiny_model):
    given = f"--hf-checkpoint {tiny_model()} --prompt-data pairs.jsonl --dry-run"
    assert "2 steps of 4 rows, 1 update(s) a step, at a rate of 1e-05" in (
        succeeded(offline.command(f"{given} --loss-type sft_loss --debug-train-only --global-batch-size 4")).out
    )
    assert "1 step of 16 pairs, 1 update(s) a step, at a rate of 1e-06" in (
        succeeded(offline.command(f"{given} --loss-type dpo")).out
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--loss-type sft --dpo-beta 0.2", "dpo_beta needs --loss-type dpo"),
        ("--loss-type dpo --kl-loss-coef 0.1", "kl_loss_coef is for reinforcement learning"),
        ("--loss-type sft --n-samples-per-prompt 4", "sft samples nothing"),
        ("--loss-type sft --rm-type math", "this run generates nothing"),
        ("--loss-type dpo --eval-prompt-data heldout heldout.jsonl", "'heldout' has no responses"),
        ("--loss-type sft --rollout-max-context-len 20", "every row is longer than the context of 20 tokens"),
        ('--loss-type sft --resource {"actor":[1,0],"rollout":[1,0]}', "leave out rollout"),
        (f'--loss-type sft --resource {{"actor":[1,0]}} {HELDOUT} --rm-type math', "rollout is missing"),
        ("--lr 0.1", "set --loss-type dpo"),
        ("--response-key chosen --rm-type math", "response_key needs --loss-type sft"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(offline, flags, cause):
    assert_refused(offline.attempt(f"{flags} --save run"), cause)
    assert not Path("run").exists()


@pytest.mark.learning
def test_the_warm_start_recipes_each_gain_on_held_out_questions(job):
    succeeded(job.command(f"--config {RECIPES}/warm-start.yaml"))
    succeeded(job.command(f"--config {RECIPES}/after-warm-start.yaml --save practised"))
    before, taught = column("runs/warm-start", "eval/heldout").values()
    assert taught >= before + 0.3
    assert list(column("practised", "eval/heldout").values())[-1] >= taught + 0.2


@pytest.mark.learning
def test_the_dpo_recipe_learns_held_out_preferences(job):
    succeeded(job.command(f"--config {RECIPES}/dpo.yaml --save run"))
    assert list(column("run", "eval/heldout/accuracy").values())[-1] >= 0.7
