"""The chat template's defaults, through the app."""

from pathlib import Path

from runkit import read_samples
from tiny_models import BOS, BOS_ID, CHAT_TEMPLATE, EOS, EOS_ID


def test_a_chat_tuned_model_gets_its_template_unless_told_not_to(job):
    job.run("--save wrapped --num-rollout 1")
    job.run("--save raw --num-rollout 1 --no-apply-chat-template")
    assert all(row["prompt"].endswith(f"{EOS}\n{BOS}assistant\n") for row in read_samples("wrapped", 1))
    assert all(row["prompt"].endswith(":") for row in read_samples("raw", 1))


def test_an_end_of_turn_that_is_not_the_models_eos_stops_replies_in_training_and_in_the_export(job):
    from transformers import GenerationConfig

    Path("other.jinja").write_text(CHAT_TEMPLATE.replace(BOS, "#").replace(EOS, BOS))
    # At this temperature every token is as likely, so of 64 replies some draw each id.
    flags = "--num-rollout 1 --n-samples-per-prompt 32 --rollout-max-response-len 24 --rollout-temperature 100"
    job.run(f"--save run --save-hf out --chat-template other.jinja {flags}")
    job.run(f"--save plain --no-apply-chat-template {flags}")

    def ended(run):
        return sum(row["status"] == "completed" for row in read_samples(run, 1))

    assert ended("run") > ended("plain")
    assert set(GenerationConfig.from_pretrained("out").eos_token_id) == {EOS_ID, BOS_ID}
