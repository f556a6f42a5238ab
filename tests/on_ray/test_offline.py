"""SFT and DPO on Ray give what one process gives."""

import pytest

from end_to_end.jobs import column
from end_to_end.test_offline import HELDOUT, offline  # noqa: F401
from on_ray.drivers import resource

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("offline")]


def assert_same_as_embedded(*metrics):
    for name in ("train/loss", "train/grad_norm", "eval/heldout/loss", *metrics):
        assert column("ray", name) == pytest.approx(column("embedded", name), rel=1e-3)


def test_dpo_on_two_ranks_needs_no_engine(job, drivers):
    flags = f"--loss-type dpo {HELDOUT} --num-rollout 3"
    job.run(f"{flags} --save embedded")
    assert "Traceback" not in drivers.run(f"""{flags} --resource '{{"actor": [2, 0]}}' --fully-async --save ray""")
    assert_same_as_embedded("eval/heldout/accuracy")


def test_sft_hands_its_engine_the_weights_for_each_evaluation(job, drivers):
    flags = f"--loss-type sft {HELDOUT} --custom-rm-path my_rewards.py:varied --rollout-max-response-len 4"
    job.run(f"{flags} --eval-interval 2 --num-rollout 4 --save embedded")
    drivers.run(f"{flags} --eval-interval 2 --num-rollout 4 {resource()} --offload-train --save ray")
    assert_same_as_embedded("eval/heldout")
    assert len(set(column("ray", "eval/heldout").values())) > 1
