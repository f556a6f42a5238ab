import asyncio
from dataclasses import replace

import pytest
import torch

from relax_core import (
    InputError,
    JobConfig,
    Role,
    RunError,
    get_algorithm,
    register_algorithm,
)
from relax_core.controller import Controller, RunState
from relax_core.embedded.bus import MemoryBus
from relax_core.embedded.runtime import EmbeddedRuntime
from relax_core.roles.table import ACTOR, ROLLOUT
from relax_core.service import Service

from .fakes import Run


def zeros_sampled(sample):
    return (sample.tokens == 0).sum()


@pytest.mark.parametrize(
    ("settings", "batch", "roles"),
    [
        ({}, None, "advantages"),
        ({"use_tis": True}, 64, "advantages"),
        ({}, 32, "advantages actor_fwd"),
        ({"use_rollout_logprobs": True}, 32, "advantages"),
        ({"use_kl_loss": True}, None, "reference advantages"),
        ({"kl_coef": 0.1}, None, "reference advantages"),
        ({"kl_loss_coef": 0.1}, 32, "reference advantages actor_fwd"),
        ({"advantage_estimator": "anchored"}, None, "reference advantages"),
    ],
)
def test_table_starts_only_the_roles_that_the_loss_needs(settings, batch, roles):
    register_algorithm("anchored", replace(get_algorithm("grpo"), needs=frozenset({"ref_log_probs"})))
    found = JobConfig(**settings, global_batch_size=batch).role_names
    assert found == ["rollout", *roles.split(), "actor"]


@pytest.mark.parametrize("settings", [{}, {"kl_coef": 0.01}, {"advantage_estimator": "sapo", "global_batch_size": 8}])
def test_controller_learns_and_keeps_the_engine_on_the_trainers_weights(tmp_path, settings):
    run = Run(tmp_path, reward=zeros_sampled, n_samples_per_prompt=8, rollout_temperature=0.6, **settings)
    run.train(8)
    assert run.rows[8]["rollout/reward"] > 2 > run.rows[1]["rollout/reward"]
    assert max(row["train/logprob_gap"] for row in run.rows.values()) < 1e-6
    assert run.engine.version == 8


def test_actor_holds_the_old_policy_fixed_over_several_updates(tmp_path):
    run = Run(tmp_path, reward=zeros_sampled, n_samples_per_prompt=6, global_batch_size=4, kl_loss_coef=0.1)
    run.train(1)
    seen = [[6 * sample.group_id + sample.trajectory_id for sample in update] for update in run.trainer.updates]
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    for sample in run.trainer.updates[-1]:
        torch.testing.assert_close(sample.log_probs, sample.rollout_log_probs)
    assert run.rows[1]["train/updates"] == 3
    assert run.rows[1]["train/kl"] != 0


def test_controller_evaluates_and_saves_on_schedule(tmp_path):
    run = Run(tmp_path, evals=1)
    run.save_at = (3, 5)
    run.train(5, eval_interval=2)
    assert [step for step, row in run.rows.items() if "eval/heldout" in row] == [0, 2, 4, 5]
    assert [state.step for state in run.saved] == [3, 5]


def test_controller_resume_with_oversampling_trains_each_prompt_once(tmp_path):
    def new_run(folder):
        return Run(folder, reward=zeros_sampled, n_samples_per_prompt=4, over_sampling_batch_size=3)

    first, second, unbroken = new_run(tmp_path), new_run(tmp_path), new_run(tmp_path / "1")
    first.stop_during(group_id=3)
    stopped = first.train(4)
    assert (stopped.step, stopped.ledger.waiting, first.saved) == (1, [2], [stopped])
    assert second.train(4, resume=stopped) == unbroken.train(4)
    trained = [group.samples[0].label for step in (first.groups | second.groups).values() for group in step]
    assert trained == list(range(8))
    assert torch.equal(second.trainer.logits, unbroken.trainer.logits)


def test_controller_stop_drops_generation_and_the_step_can_be_tried_again(tmp_path):
    run = Run(tmp_path)
    run.stop_during(group_id=1)
    assert run.train(2) == RunState()
    assert (run.engine.open, run.trainer.updates, run.saved) == (0, [], [])
    run.stop = False
    run.stop_during(group_id=None)
    assert run.train(2).ledger.trained == 4


def test_controller_stop_during_training_finishes_and_saves_the_step(tmp_path):
    run = Run(tmp_path, evals=1)
    step = run.trainer.step

    def stopping_step(*args):
        run.stop = True
        return step(*args)

    run.trainer.step = stopping_step
    assert [run.train(5, eval_first=False, eval_interval=1)] == run.saved
    assert (list(run.rows), run.engine.version) == ([1], 1)
    assert "eval/heldout" not in run.rows[1]


@pytest.mark.parametrize(
    ("fails", "step"), [(lambda s: s.group_id >= 4, 2), (lambda s: s.source == "eval", 3)], ids=["train", "eval"]
)
def test_controller_saves_the_whole_steps_when_rewards_fail(tmp_path, fails, step):
    run = Run(tmp_path, evals=1, reward=lambda sample: "OSError: judge down" if fails(sample) else 1)
    with pytest.raises(RunError, match="judge down"):
        run.train(3, eval_first=False)
    assert [(state.step, state.ledger.issued) for state in run.saved] == [(step, 2 * step)]


def test_controller_stops_services_and_saves_nothing_when_training_fails(tmp_path):
    run = Run(tmp_path)
    step = run.trainer.step

    def failing_step(*args):
        if run.trainer.updates:
            raise RunError("out of memory")
        return step(*args)

    run.trainer.step = failing_step
    with pytest.raises(RunError, match="out of memory"):
        run.train(3)
    assert (run.engine.closed, run.scorer.closed, run.saved) == (True, True, [])


def test_controller_saves_the_whole_steps_when_sampling_fails(tmp_path):
    def reward(sample):
        if sample.group_id >= 4:
            raise MemoryError("while sampling")
        return 1

    run = Run(tmp_path, reward=reward)
    with pytest.raises(MemoryError):
        run.train(5)
    assert [state.step for state in run.saved] == [2]


def test_controller_trains_on_no_rewards_that_came_in_beside_a_stop(tmp_path):
    def reward(sample):
        run.stop = run.stop or sample.group_id >= 2
        return 1

    run = Run(tmp_path, reward=reward)
    assert run.train(5).step == len(run.trainer.updates) == 1


class Logged:
    def __init__(self, name, log):
        self.name, self.log = name, log
        log.append(f"start {name}")

    async def identity(self):
        return self

    async def close(self):
        self.log.append(f"close {self.name}")


def test_controller_stops_started_services_when_one_cannot_start():
    async def job():
        async with Controller(
            dict(zip([ROLLOUT, Role(name="b", build=id), ACTOR], services, strict=True)), MemoryBus(), JobConfig()
        ).running():
            pytest.fail("The run began")

    log, runtime = [], EmbeddedRuntime()
    services = [Service(name, lambda name=name: Logged(name, log), runtime) for name in "ab"]
    services.append(Service("c", lambda: get_algorithm("unknown"), runtime))
    with pytest.raises(InputError, match="unknown"):
        asyncio.run(job())
    assert log == ["start a", "start b", "close b", "close a"]


def test_service_restart_closes_the_role_and_builds_another():
    async def job():
        service = Service("a", lambda: Logged("a", log), EmbeddedRuntime())
        await service.start()
        before = await service.call("identity")
        await service.restart()
        assert await service.call("identity") is not before

    log = []
    asyncio.run(job())
    assert log == ["start a", "close a", "start a"]
