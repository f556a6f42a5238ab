"""Defaults that follow from other settings, or from the model. A value that the user chose always wins."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import create_model
from pydantic_core import to_jsonable_python

from relax_app.config import TrainConfig
from relax_core import get_algorithm
from relax_core.algorithms.registry import BUILT_IN
from runkit import Layer, resolve
from runkit.layers import with_chosen

# Adapters learn best at about ten times the rate of whole weights.
LORA_LR = 1e-5
THINKING_RESPONSE_LEN = 8192

DERIVED = frozenset(
    {"use_tis", "lr", "rollout_max_response_len", "rollout_stop_token_ids"}.union(
        *(algorithm.defaults for algorithm in BUILT_IN.values())
    )
)

_CAUSES = ("advantage_estimator", "plugins", "max_staleness", "use_rollout_logprobs", "lora_rank")
_FIELDS: dict[str, Any] = TrainConfig.model_fields
_Causes = create_model("_Causes", **{name: (_FIELDS[name].annotation, _FIELDS[name]) for name in _CAUSES})


def with_derived(layers: list[Layer]) -> list[Layer]:
    """A stored run keeps each value that it derived until a later layer changes what the value follows from."""
    now = _implied_by(layers)
    kept = []
    for layer in layers:
        if layer.run_format:
            before = _implied_by([layer], plugins_of=layers)
            layer = _with_defaults_told_apart(layer, before) if layer.run_format == 1 else layer
            layer = layer.without({key for key in layer.defaults if before.get(key) != now.get(key)})
        kept.append(layer)
    return [Layer.of_defaults(now, "the defaults that follow from other settings"), *kept]


def with_values(config: TrainConfig, **derived: Any) -> TrainConfig:
    """The config with these values, which do not count as chosen."""
    return with_chosen(config.model_copy(update=derived), config.model_fields_set)


def response_limit(config: TrainConfig, chat_template: object) -> int:
    """A model that thinks first would reach no answer within the usual limit, and so earn no reward."""
    if "rollout_max_response_len" in config.model_fields_set or config.destination.loads_a_run:
        return config.rollout_max_response_len
    thinks = any(marker in str(chat_template) for marker in ("</think>", "<think>", "<|channel|>analysis"))
    turned_off = False in (config.apply_chat_template, config.apply_chat_template_kwargs.get("enable_thinking"))
    usual: int = _FIELDS["rollout_max_response_len"].default
    return THINKING_RESPONSE_LEN if thinks and not turned_off else usual


def _implied_by(layers: list[Layer], plugins_of: list[Layer] | None = None) -> dict[str, Any]:
    causes = _causes(layers)
    plugins = {*causes["plugins"]} if plugins_of is None else {*causes["plugins"], *_causes(plugins_of)["plugins"]}
    implied: dict[str, Any] = {}
    if causes["max_staleness"] and not causes["use_rollout_logprobs"]:
        implied["use_tis"] = True  # Without a correction, stale samples would bias the gradient.
    if causes["lora_rank"]:
        implied["lr"] = LORA_LR
    return implied | dict(get_algorithm(causes["advantage_estimator"], sorted(plugins)).defaults)


def _causes(layers: list[Layer]) -> dict[str, Any]:
    """Checked apart from the rest, which may fit together only once the derived values are in."""
    return dict(resolve(_Causes, *(layer.without(layer.values.keys() - set(_CAUSES)) for layer in layers)))


def _with_defaults_told_apart(stored: Layer, implied: Mapping[str, Any]) -> Layer:
    """Format 1 does not say what was chosen, so a value counts as chosen unless it is what a run would get anyway."""
    usual = {key: field.get_default(call_default_factory=True) for key, field in _FIELDS.items()} | dict(implied)
    del usual["rollout_max_response_len"]  # It did not depend on the model, and must not begin to.
    usual = to_jsonable_python(usual, fallback=str)
    return replace(stored, defaults=frozenset(key for key in usual if stored.values.get(key) == usual[key]))
