"""Request validation, stop conditions and detokenization, which both engines share."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from relax_backends.engine.scheduler import Job
from relax_backends.model.media_tokens import media_problem, rotary_positions, token_keys
from relax_backends.model.spec import ModelSpec
from relax_core import MAX_SAMPLING_MASK, Generation, InputError, Request, SamplingMask, Status

_LONGEST_CHARACTER_BYTES = 4


def new_job(
    request: Request, spec: ModelSpec, cache_tokens: int, root: int = -1, cache_setting: str = "--kv-cache-gib"
) -> Job:
    """Validate a request now, because an error in the forward pass would fail the whole batch."""
    tokens, params = [int(token) for token in request.tokens], request.sampling
    max_length = min(len(tokens) + params.max_new_tokens, spec.context_length)
    if not 0 < len(tokens) < max_length:
        problem = (
            f"has {len(tokens)} tokens and asks for {params.max_new_tokens} more. "
            f"It needs at least one of each, within the context of {spec.context_length}"
        )
    elif not 0 <= request.resumed < len(tokens):
        problem = f"resumes {request.resumed} of its {len(tokens)} tokens, and at least one must be the prompt"
    elif max_length > cache_tokens:
        problem = f"may reach {max_length} tokens, and the cache holds {cache_tokens}. Raise {cache_setting}"
    elif min(tokens) < 0 or max(tokens) >= spec.text_config.vocab_size:
        problem = f"has a token outside the model's vocabulary of {spec.text_config.vocab_size}"
    elif not 0 <= params.temperature < math.inf:
        problem = f"has temperature {params.temperature}, which must be finite and at least 0"
    elif not 0 < params.top_p <= 1:
        problem = f"has top_p {params.top_p}, which must be above 0 and at most 1"
    elif "" in params.stop:
        problem = "has an empty stop string"
    elif request.return_routed_experts and not spec.routing:
        problem = f"asks for routed experts, which {spec.name} cannot give, as {spec.no_routing_reason}"
    elif request.return_sampling_mask and not (params.temperature and 0 < params.top_k <= MAX_SAMPLING_MASK):
        problem = (
            f"asks for a sampling mask, which needs a temperature above 0 and a top_k of 1 to {MAX_SAMPLING_MASK}"
        )
    elif not 0 <= request.routed_experts_start < len(tokens):
        problem = f"has routed_experts_start {request.routed_experts_start}, outside its {len(tokens)} tokens"
    elif unreadable := media_problem(spec, len(tokens) - request.resumed, request.media):
        problem = unreadable
    else:
        job = Job(request, tokens, max_length, root)
        if request.media:
            job.request_keys = token_keys(np.array(tokens, dtype=np.int64), request.media).tolist()
            next_position = rotary_positions(spec, range(len(tokens) + 1), request.media)[0, -1]
            job.position_shift = float(next_position) - len(tokens)
            job.longest_image = spec.has_bidirectional_media * max(len(item.positions) for item in request.media)
        return job
    raise InputError(f"Request {request.id} {problem}.")


def finish_status(job: Job, spec: ModelSpec) -> Status | None:
    """The job's final status if its newest token ends it, or else None."""
    params = job.request.sampling
    if job.tokens[-1] in spec.stop_token_ids or job.tokens[-1] in params.stop_token_ids:
        return Status.COMPLETED
    if params.stop:
        # Each token is at least one byte. Decode one more, because some tokenizers strip a leading space.
        tail = _tail(job, max(len(stop.encode()) for stop in params.stop) + 1, spec.tokenizer)
        if any(stop in tail for stop in params.stop):
            return Status.COMPLETED
    return Status.TRUNCATED if len(job.tokens) >= job.max_length else None


def generation_of(job: Job, status: Status, spec: ModelSpec) -> Generation:
    """The job's new tokens, and the text of its whole response."""
    tokens = job.tokens[len(job.request.tokens) :]
    hidden = _hidden_tokens(spec, job.request.sampling.stop_token_ids)
    text = spec.tokenizer.decode([token for token in job.tokens[job.prompt_length :] if token not in hidden])
    experts = None
    if job.routed_experts and spec.routing:
        # A server may have gone on past the token that ended the job.
        known = np.concatenate(job.routed_experts)[: len(job.tokens) - 1 - job.request.routed_experts_start]
        experts = np.concatenate([known, spec.routing.unknown(1)])
    masks = job.sampling_masks[: len(tokens)]  # The job may have been aborted while its next token was drawn.
    mask = SamplingMask.of([kept for kept, _ in masks], [log_mass for _, log_mass in masks]) if masks else None
    return Generation(
        tokens=tokens,
        log_probs=job.log_probs,
        versions=job.versions,
        text=text,
        status=status,
        routed_experts=experts,
        sampling_mask=mask,
    )


def _hidden_tokens(spec: ModelSpec, stop_token_ids: Iterable[int]) -> set[int]:
    """The special tokens that a response's text leaves out. Rewards and agents need the others, such as </think>."""
    tokenizer = spec.tokenizer
    # A placeholder in an agent's reply would be taken for an image when the conversation is encoded again.
    owners = (spec.processor, tokenizer) if spec.processor else ()
    placeholders = (getattr(owner, f"{kind}_token", None) for owner in owners for kind in ("image", "video", "audio"))
    candidates = {
        *spec.stop_token_ids,
        *stop_token_ids,
        *(getattr(tokenizer, f"{role}_token_id", None) for role in ("bos", "eos", "pad", "unk")),
        *(tokenizer.convert_tokens_to_ids(str(token)) for token in placeholders if token),
    }
    return {
        token for token in candidates if token is not None and not tokenizer.decode([token], skip_special_tokens=True)
    }


def _tail(job: Job, length: int, tokenizer: Any) -> str:
    """The text of at least the response's last `length` tokens."""
    # If the cut falls inside a character, SentencePiece garbles all adjacent byte tokens, including newlines.
    for reach in range(length, length + _LONGEST_CHARACTER_BYTES):
        text: str = tokenizer.decode(job.tokens[max(job.prompt_length, len(job.tokens) - reach) :])
        if not text.startswith("\N{REPLACEMENT CHARACTER}"):
            break
    return text
