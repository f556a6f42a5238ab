"""Rewards from an HTTP server."""

from collections.abc import Sequence
from dataclasses import replace

from relax_core import InputError, Sample, without_secrets_of
from relax_rollout.rewards.answers import last_boxed
from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.json_server import JsonServer
from relax_rollout.rewards.outcome import Failure, Outcome, read_result
from relax_rollout.rewards.reward import Reward


class RemoteReward(Reward):
    """Posts `{prompt, response, label}` and reads a JSON number or object."""

    settings = ("rm_url", "reward_key", "reward_timeout_score")

    def __init__(self, config: RewardConfig, *, boxed: bool) -> None:
        if not config.rm_url:
            raise InputError("The reward remote_rm needs the server's address. Set --rm-url.")
        self._url, self._key, self._boxed = config.rm_url, config.reward_key, boxed
        self._server = JsonServer(config.rm_url, "--rm-url", config)

    async def __call__(self, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        (sample,) = samples
        response = (last_boxed(sample.response) or "") if self._boxed else sample.response
        reply = await self._server.post({"prompt": sample.prompt, "response": response, "label": sample.label})
        if isinstance(reply, Failure):
            return reply
        if isinstance(outcome := read_result(reply, self._server.name, self._key), Failure):
            return replace(outcome, detail=without_secrets_of(self._url, outcome.detail))
        return [outcome]

    async def close(self) -> None:
        await self._server.close()
