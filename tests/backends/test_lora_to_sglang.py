"""A trainer's adapters reach a real SGLang server as merged matrices."""

import pytest

from end_to_end.jobs import column
from sglang_servers import SGLANG_PYTHON

pytestmark = pytest.mark.backends

SGLANG = f"--rollout-backend sglang --sglang-python {SGLANG_PYTHON}"


@pytest.mark.usefixtures("fork_server")
@pytest.mark.parametrize(("family", "targets"), [("llama", "q_proj v_proj up_proj"), ("qwen3_moe", "experts")])
def test_lora_sglang_follows_the_trainer_and_evaluates_its_checkpoint(job, tiny_model, family, targets):
    # Llama's are only some of the matrices that SGLang fuses into one.
    lora = f"--hf-checkpoint {tiny_model(family)} --lora-rank 4 --lora-target-modules {targets} --lr 3e-2"
    job.run(f"{SGLANG} {lora} --eval-prompt-data heldout heldout.jsonl --num-rollout 3 --save run")
    assert min(column("run", "train/grad_norm").values()) > 0
    assert max(column("run", "train/logprob_gap").values()) < 1e-3
    job.load("run --eval-only --save later")
    scores = column("run", "eval/heldout")
    assert column("later", "eval/heldout")[3] == scores[3] != scores[0]
