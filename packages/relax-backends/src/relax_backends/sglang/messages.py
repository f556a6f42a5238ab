"""Builds requests to SGLang's `/generate`, and parses its replies."""

import base64
import math
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relax_backends.engine.scheduler import Job
from relax_backends.model.spec import ModelSpec
from relax_core import Experts, RunError, SamplingParams

_MAX_STOP_STRINGS = 32
_MIN_TEMPERATURE = 1e-6
_GREEDY_TOP_P = 1e-6
_MAX_TOP_K = 2**30


def continuation(job: Job, spec: ModelSpec) -> dict[str, Any]:
    """A request for the rest of the job. Its stop conditions only save work, since the caller checks them again."""
    params = job.request.sampling
    sampling = _distribution(params) | {
        "max_new_tokens": job.max_length - len(job.tokens),
        "sampling_seed": job.request.seed % 2**63,
        "stop": list(params.stop[:_MAX_STOP_STRINGS]),
        "stop_token_ids": sorted(token for token in {*spec.stop_token_ids, *params.stop_token_ids} if token >= 0),
    }
    experts = {"return_routed_experts": True, "routed_experts_start_len": job.routed_length}
    mask = {"return_sampling_mask": True} if job.request.return_sampling_mask else {}
    return _body(job.tokens, sampling) | (experts if job.request.return_routed_experts else {}) | mask


def scoring(tokens: Sequence[int], new_tokens: int = 1) -> dict[str, Any]:
    """Asks for the log-probs of the tokens themselves, and for `new_tokens` greedy ones."""
    sampling = {"max_new_tokens": new_tokens, "temperature": 0.0, "ignore_eos": True}
    return _body(tokens, sampling) | {"logprob_start_len": 0}


def sampled(reply: Any) -> list[tuple[int, float]]:
    """Each new token and its log-prob."""
    rows = reply["meta_info"].get("output_token_logprobs") or []
    if len(rows) != len(reply["output_ids"]):
        raise RunError(f"SGLang gave {len(rows)} log-probs for {len(reply['output_ids'])} tokens.")
    if not all(row[0] is not None and math.isfinite(row[0]) for row in rows):
        raise RunError("The model's logits are not finite. Resume with a lower --lr, or with --dtype float32.")
    return [(row[1], row[0]) for row in rows]


def sampling_masks(reply: Any, log_probs: Sequence[float]) -> list[tuple[NDArray[np.int32], float]]:
    """The set that each new token was drawn from, and the log of its probability."""
    sets, within = (reply["meta_info"].get(f"output_token_sampling_{key}") or [] for key in ("mask", "logprobs"))
    if len(sets) < len(log_probs):
        raise RunError(
            f"SGLang gave {len(sets)} sampling masks for {len(log_probs)} tokens. If this server cannot return them, "
            "add --no-keep-sampling-mask."
        )
    return [(np.array(sets[i], dtype=np.int32), log_prob - within[i]) for i, log_prob in enumerate(log_probs)]


def sampling_mask_bytes(job: Job) -> int:
    """About the most that they add to a reply, in JSON. A set may exceed top-k by its ties."""
    return 16 * job.max_length * job.request.sampling.top_k if job.request.return_sampling_mask else 0


def routed_experts(reply: Any, rows: int, spec: ModelSpec) -> Experts | None:
    """The reply's `rows` of experts. SGLang sends rows for the dense layers too, and none for the newest token."""
    encoded, routing = reply["meta_info"].get("routed_experts"), spec.routing
    assert routing is not None
    if not encoded and reply["meta_info"]["finish_reason"]["type"] == "abort":
        return None  # It was waiting to be recomputed, and had no slots to read them from.
    flat = np.frombuffer(base64.b64decode(encoded or ""), dtype=np.int32)
    shape = (rows, spec.text_config.num_hidden_layers, routing.top_k)
    if flat.size != math.prod(shape):
        raise RunError(
            f"SGLang gave {flat.size} routed experts, not {' x '.join(map(str, shape))} (tokens, layers, top k). "
            "Its server needs --enable-return-routed-experts."
        )
    experts = flat.reshape(shape)[:, routing.layers]
    if not routing.are_choices(experts):
        raise RunError(
            "SGLang did not record the experts that it used, as happens with kernels that route for themselves. "
            "Try --sglang-moe-runner-backend triton."
        )
    return np.sort(experts).astype(routing.unknown(0).dtype)


def routed_experts_bytes(job: Job, spec: ModelSpec) -> int:
    """The most that they add to a reply: each is 32 bits, in base64."""
    if not (job.request.return_routed_experts and spec.routing):
        return 0
    return 6 * job.max_length * int(spec.text_config.num_hidden_layers) * spec.routing.top_k


def scores(reply: Any) -> list[float]:
    """The log-prob of each token of the prompt after the first."""
    return [math.nan if row[0] is None else row[0] for row in reply["meta_info"]["input_token_logprobs"][1:]]


def _body(tokens: Sequence[int], sampling: dict[str, Any]) -> dict[str, Any]:
    # Use a random id, because SGLang aborts every request whose id starts with the one to abort.
    return {"rid": uuid.uuid4().hex, "input_ids": list(tokens), "sampling_params": sampling, "return_logprob": True}


def _distribution(params: SamplingParams) -> dict[str, Any]:
    if params.temperature == 0:
        return {"temperature": 0.0}
    temperature = max(params.temperature, _MIN_TEMPERATURE)
    if params.top_k == 1:
        # SGLang takes top-k 1 for greedy, and leaves log-probs unscaled whenever its whole batch is greedy.
        return {"temperature": temperature, "top_k": 2, "top_p": _GREEDY_TOP_P}
    top_k = params.top_k if 0 < params.top_k < _MAX_TOP_K else -1
    return {"temperature": temperature, "top_k": top_k, "top_p": params.top_p}
