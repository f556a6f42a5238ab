import shutil

import pytest

from end_to_end.jobs import assert_refused, checkpoint_file, column, seeded_metrics, weights

MEASURED = "--use-kl-loss --kl-loss-type k2 --lr 1e-2 --rollout-top-k 20"
MOVING = "--kl-loss-coef 0.5 --kl-loss-type k2 --lr 1e-2 --ref-update-interval 2"


@pytest.mark.parametrize("how", ["", "--lora-rank 4", "--dtype bfloat16", "--ref-load {other}"])
def test_moving_reference_follows_the_policy_and_resumes_exactly(job, tiny_model, how):
    flags = f"{MOVING} {how.format(other=tiny_model('qwen3', seed=1))}"
    job.run(f"{flags} --num-rollout 5 --save unbroken")
    same_as_policy = [step for step, kl in column("unbroken", "train/kl").items() if kl < 1e-9]
    assert same_as_policy == ([3, 5] if "--ref-load" in how else [1, 3, 5])

    job.run(f"{flags} --num-rollout 1 --save run")
    for steps in (3, 4, 5):
        job.load(f"run --num-rollout {steps}")
    assert weights("run") == weights("unbroken")
    assert seeded_metrics("run") == seeded_metrics("unbroken")


def test_moving_reference_scores_as_an_export_of_that_step_and_leaves_the_policy_alone(job):
    job.run(f"{MEASURED} --ref-update-interval 2 --num-rollout 4 --save moving")
    job.run(f"{MEASURED} --save fixed --save-hf second")
    job.load("fixed --ref-load second --num-rollout 4")
    assert column("moving", "train/kl") == pytest.approx(column("fixed", "train/kl"), rel=1e-4, abs=1e-9)
    assert weights("moving") == weights("fixed")


def test_moving_reference_turned_on_in_a_resume_begins_as_the_initial_model(job):
    job.run(f"{MEASURED} --num-rollout 3 --save fixed")
    job.run(f"{MEASURED} --save run")
    job.load("run --ref-update-interval 3 --num-rollout 4")
    assert column("run", "train/kl")[3] == pytest.approx(column("fixed", "train/kl")[3], rel=1e-4)
    assert column("run", "train/kl")[4] < 1e-9


def test_moving_reference_that_is_missing_from_its_checkpoint_is_refused(job):
    job.run(f"{MOVING} --num-rollout 3 --save run")
    shutil.rmtree(checkpoint_file("run", name="reference"))
    assert_refused(job.command("--load run --num-rollout 4"), "reference")


def test_moving_reference_goes_with_a_branch_and_begins_again_in_a_fine_tuned_run(job):
    job.run(f"{MOVING} --num-rollout 4 --save-interval 1 --save run")
    job.load("run --checkpoint 3 --save branch")
    assert weights("branch") == weights("run")
    job.run(f"{MOVING} --fine-tune run --save next")
    assert column("next", "train/kl")[1] < 1e-9 < column("next", "train/kl")[2]
