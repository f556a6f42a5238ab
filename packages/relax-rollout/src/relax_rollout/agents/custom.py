"""A custom generate function, which is the user's own episode loop over tokens, and the guards for user code."""

import inspect
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

from relax_core import Episode, EpisodeError, InputError, Limits, Sample, Status, import_function, shared_length
from relax_core import LimitReachedError as LimitReachedError
from relax_rollout.agents.chat_format import ChatFormat
from relax_rollout.agents.content import as_content, files_of
from relax_rollout.rewards.outcome import Failure, read_result
from relax_rollout.rewards.signature import accepts, describe, is_async

_ADJUSTABLE = ("max_new_tokens", "stop")


class _FaultError(EpisodeError):
    """The user's code blames the sample. Unless `scoring_faults` takes it, it fails the episode like any error."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure


class AgentModel:
    """The policy, as a custom generate function sees it."""

    def __init__(self, episode: Episode, chat: ChatFormat) -> None:
        self.tokenizer = chat.tokenizer
        self._episode, self._chat = episode, chat

    async def generate(self, sample: Sample, sampling_params: Mapping[str, Any] | None = None) -> str:
        """Add a reply to `sample`, and return its text. Past a limit this raises, and the episode is truncated."""
        given, own = sampling_params or {}, asdict(self._episode.sampling)
        if changed := [name for name in given if name not in _ADJUSTABLE and given[name] != own.get(name)]:
            raise EpisodeError(
                f"invalid: of sampling_params only max_new_tokens and stop may change, not {changed[0]}"
            )
        stop, most = given.get("stop") or (), given.get("max_new_tokens", own["max_new_tokens"])
        stop = (stop,) if isinstance(stop, str) else tuple(stop)
        if most < 1 or "" in stop:
            raise EpisodeError("invalid: max_new_tokens must be at least 1, and no stop string may be empty")
        reply, branch = await self._episode.generate(
            sample.tokens.tolist(), sample.media, max_new_tokens=most, stop=stop
        )
        sample.append_sampled(reply.tokens, reply.log_probs, reply.versions)
        sample.response, sample.status = reply.text, reply.status
        sample.turns.append({"role": "assistant", "content": reply.text})
        branch.turns = list(sample.turns)
        return reply.text

    async def observe(self, sample: Sample, text: str, images: Sequence[Any] = ()) -> None:
        """Append an observation, which is masked from the loss. `text` has the model's placeholder for each image."""
        sample.append_observed(*await self._chat.encode(text, files_of([{"content": as_content(list(images))}])))
        sample.turns.append({"role": "user", "content": text})


class CustomAgent:
    def __init__(self, path: str, chat: ChatFormat, limits: Limits, args: object) -> None:
        self.limits, self._chat, self._args = limits, chat, args
        self._function = function = import_function(path)
        self._takes_evaluation = "evaluation" in inspect.signature(function).parameters
        keywords = ("model", "evaluation") if self._takes_evaluation else ("model",)
        if not (accepts(function, 3, *keywords) and is_async(function)):
            raise InputError(
                f"{describe(function)} must be an async function of (args, sample, sampling_params, model), and may "
                "take evaluation too. It samples with `await model.generate(sample, sampling_params)`."
            )

    async def play(self, episode: Episode) -> None:
        with scoring_faults(episode):
            await self._play(episode)

    async def close(self) -> None:
        """There is nothing to release."""

    async def _play(self, episode: Episode) -> None:
        named: dict[str, Any] = {"evaluation": episode.evaluation} if self._takes_evaluation else {}
        model = AgentModel(episode, self._chat)
        with as_episode_error():
            result = await self._function(
                self._args, episode.blank_sample(), asdict(episode.sampling), model=model, **named
            )
        samples = result if isinstance(result, list) else [result]
        if not samples or not all(isinstance(sample, Sample) for sample in samples):
            raise EpisodeError(
                f"invalid: the generate function returned {reprlib.repr(result)}, not a sample or a list"
            )
        last = samples[-1]
        if last.status in (Status.FAILED, Status.ABORTED):
            raise EpisodeError(last.error or f"{last.status}: the generate function gave up")
        _keep_only_returned(episode.branches, samples)
        if episode.branches:
            scored = episode.branches[-1]
            scored.response, scored.turns, scored.status = last.response, last.turns, Status(last.status)
        episode.metadata = last.metadata
        episode.reward = None if last.reward is None else checked_reward(last.reward, "the generate function")


@contextmanager
def as_episode_error() -> Iterator[None]:
    """An exception becomes the episode's error, with the user's file and line."""
    try:
        yield
    except (EpisodeError, LimitReachedError):
        raise
    except (Exception, SystemExit) as error:
        raise _error_for(Failure.from_exception(error)) from error


@contextmanager
def scoring_faults(episode: Episode) -> Iterator[None]:
    """A fault ends the episode with its score. Before the model's first reply, there is no sample to blame."""
    try:
        yield
    except _FaultError as error:
        if not episode.branches:
            raise
        episode.reward, episode.fault = error.failure.score, error.failure.detail


def _error_for(failure: Failure) -> EpisodeError:
    return EpisodeError(str(failure)) if failure.score is None else _FaultError(failure)


def checked_reward(value: object, source: str) -> float:
    reward = read_result(value, source, None)
    if isinstance(reward, Failure):
        raise _error_for(reward)
    return reward


def _keep_only_returned(branches: Sequence[Sample], returned: Sequence[Sample]) -> None:
    """Apply the returned loss masks. Each trained token must have been sampled after exactly the ids before it."""
    wanted = [np.zeros_like(branch.loss_mask) for branch in branches]
    for sample in returned:
        unclaimed = np.array(sample.loss_mask, dtype=np.bool_)
        if unclaimed.shape != (len(sample.tokens),):
            raise EpisodeError("misaligned: loss_mask must be as long as tokens, the prompt's included")
        for branch, mask in zip(branches, wanted, strict=True):
            length = shared_length(branch, sample.tokens.tolist(), sample.media)
            claimed = unclaimed[:length] & branch.loss_mask[:length]
            mask[:length] |= claimed
            unclaimed[:length] &= ~claimed
        if unclaimed.any():
            raise EpisodeError(
                f"misaligned: token {unclaimed.argmax()} is marked for training, but model.generate did not sample it "
                "after the tokens before it"
            )
    for branch, mask in zip(branches, wanted, strict=True):
        branch.loss_mask = mask
        branch.rollout_log_probs[~mask], branch.versions[~mask] = 0, -1
