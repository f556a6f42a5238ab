"""Weights from Megatron's tensor-parallel ranks, through DCS, into a real server that is attached or launched."""

import asyncio

import numpy as np
import pytest
from torch import distributed

from relax_backends import TrainerConfig
from relax_backends.probe import with_probe
from relax_backends.sglang import weight_update
from relax_backends.weight_sync import DcsSync
from relax_core import Prompt, Request, Sample, SamplingParams
from relax_dcs import Coordinator
from sglang_servers import shared_engine, spec_of
from trainer_ranks import Likelihood, RankedMegatron

pytestmark = pytest.mark.backends

PROMPT = Prompt(tokens=[5, 17, 40, 8, 61, 33, 12])


@pytest.mark.parametrize(
    ("family", "launched"), [("qwen3", False), ("qwen3", True), ("qwen3_moe", False), ("qwen3_5_moe_text", True)]
)
def test_sglang_matches_megatron_after_a_sync_and_not_before(tiny_model, monkeypatch, family, launched):
    monkeypatch.setattr(weight_update, "BUCKET_BYTES", 20_000)
    spec = spec_of(tiny_model(family))
    trainer = RankedMegatron(spec, TrainerConfig(lr=1e-2), tensor_model_parallel_size=2)

    async def sampled(engine):
        sampling = SamplingParams(max_new_tokens=24, temperature=0.7, top_p=0.9)
        result = await engine.generate(Request(id="a", tokens=PROMPT.tokens, sampling=sampling))
        sample = Sample.from_prompt(PROMPT)
        sample.append_sampled(result.tokens, result.log_probs, result.versions)
        return sample

    def gap(sample):
        return np.abs(trainer.log_probs([sample], 0.7)[0] - sample.rollout_log_probs).max()

    async def publish(rank, address):
        sync = DcsSync(
            address, bucket_bytes=4096, rank=distributed.get_rank(), world_size=distributed.get_world_size()
        )
        await sync.publish(1, lambda: with_probe(rank.shards(), rank, spec), "never")
        await sync.close()

    async def scenario(address):
        engine, sync = await shared_engine(tiny_model(family), launched=launched), DcsSync(address)
        try:
            sync.subscribe("engine", engine)
            trainer.step([await sampled(engine)], Likelihood())
            before = await sampled(engine)
            await asyncio.to_thread(trainer.call, lambda rank: asyncio.run(publish(rank, address)))
            assert (engine._servers._group is None) == launched
            return before, await sampled(engine)
        finally:
            await sync.close()
            await engine.close()

    with Coordinator() as coordinator:
        before, after = asyncio.run(scenario(coordinator.address))
    print(f"largest gap: {gap(before):.2g} without the sync, {gap(after):.2g} with it")
    assert gap(after) < 1e-3 < gap(before)
    assert set(after.versions[after.loss_mask]) == {1}
