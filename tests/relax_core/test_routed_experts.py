"""How each token's experts get from the engine, or from the old policy's pass, to the trainer."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from relax_core import Episode, InputError, JobConfig, Limits, Prompt, Request, SamplingParams, StageRole
from relax_core.roles.table import ROLES

from .fakes import FakeEngine, FakeTrainer, Run
from .test_pipeline import Interruptible


def labelled(reply, request, label):
    """The reply, with `label` as the one expert of every token that the engine ran."""
    if not request.return_routed_experts:
        return reply
    rows = len(request.tokens) + len(reply.tokens) - request.routed_experts_start
    return replace(reply, routed_experts=np.array([label] * (rows - 1) + [-1], dtype=np.int8)[:, None, None])


def test_routed_experts_of_a_partial_rollout_are_those_that_sampled_each_token(tmp_path, monkeypatch):
    class Labelling(Interruptible):
        async def generate(self, request):
            reply = await super().generate(request)
            return labelled(reply, request, reply.versions[-1])

    monkeypatch.setattr(f"{Run.__module__}.FakeEngine", Labelling)
    partial = {"partial_rollout": True, "over_sampling_batch_size": 4, "max_staleness": 1}
    run = Run(tmp_path, use_rollout_routing_replay=True, rollout_max_response_len=16, **partial)
    run.train(2)
    sample = run.trainer.updates[1][0]
    assert sample.versions.tolist() == [-1] + [0] * 10 + [1] * 6
    assert sample.routed_experts.ravel().tolist() == [0] * 10 + [1] * 6 + [-1]
    assert {request.routed_experts_start for request in run.engine.requests} == {0, 10}


def test_routed_experts_are_not_asked_for_in_evaluation(tmp_path):
    run = Run(tmp_path, use_rollout_routing_replay=True, evals=1)
    run.train(1)
    asked = {(request.id.split("/")[0], request.return_routed_experts) for request in run.engine.requests}
    assert asked == {("train", True), ("eval", False)}


def test_routed_experts_follow_each_branch_of_an_episode():
    engine = FakeEngine()

    async def send(request):
        return labelled(await engine.generate(request), request, len(engine.requests))

    async def play():
        _, first = await episode.generate([5, 6])
        await episode.generate([5, 9])
        await episode.generate([*first.tokens, 7, 8])

    pattern = Request(id="a", tokens=(), sampling=SamplingParams(max_new_tokens=99), return_routed_experts=True)
    episode = Episode(Prompt(tokens=[5, 6]), pattern, Limits(turns=3, context_length=99), send)
    asyncio.run(play())
    found = [branch.routed_experts.ravel().tolist() for branch in episode.branches]
    assert found == [[2, 2, 2, 2, -1], [1, 1, 1, 1, 3, 3, 3, 3, 3, -1]]


@pytest.mark.parametrize("use_rollout_logprobs", [False, True])
def test_routed_experts_of_the_old_policy_reach_every_update(tmp_path, monkeypatch, use_rollout_logprobs):
    def log_probs_and_experts(self, samples, temperature):
        experts = [np.full((len(sample.tokens), 1, 1), len(self.updates), dtype=np.int8) for sample in samples]
        return self.log_probs(samples, temperature), experts

    monkeypatch.setattr(FakeTrainer, "log_probs_and_experts", log_probs_and_experts, raising=False)
    run = Run(tmp_path, use_routing_replay=True, global_batch_size=2, use_rollout_logprobs=use_rollout_logprobs)
    run.train(2)
    assert [{int(sample.routed_experts.max()) for sample in update} for update in run.trainer.updates] == [
        {version} for version in (0, 0, 2, 2)
    ]
    assert not any(request.return_routed_experts for request in run.engine.requests)


def test_routed_experts_that_no_stage_writes_are_refused(monkeypatch):
    monkeypatch.setitem(ROLES, "actor_fwd", StageRole(name="actor_fwd", build=id, writes=("log_probs",)))
    with pytest.raises(InputError, match="reads 'routed_experts', which no stage writes"):
        _ = JobConfig(use_routing_replay=True, global_batch_size=2).roles
