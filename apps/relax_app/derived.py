"""Defaults that follow from other settings. A value that the user chose always wins."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import create_model
from pydantic_core import to_jsonable_python

from relax_app.config import TrainConfig
from relax_core import BUILT_IN, AlgorithmConfig
from relax_rollout import DataConfig
from runkit import Layer, resolve

# The plan works these out, from the model and its chat template.
FROM_THE_MODEL = frozenset(
    {
        *("lora_rank", "lora_alpha", "lora_target_modules", "lora_export", "adapter_base", "use_tis"),
        *("rollout_max_response_len", "rollout_stop_token_ids", "rollout_stop"),
    }
)
_FROM_THE_ALGORITHM = {key for algorithm in BUILT_IN.values() for key in algorithm.defaults}
DERIVED = FROM_THE_MODEL.union(
    ["n_samples_per_prompt", "rollout_batch_size", "calculate_per_token_loss"],
    ["lr", "offload_train", "prompt_data", "chat_template_date", "keep_sampling_mask"],
    _FROM_THE_ALGORITHM,
)

_CAUSES = (
    *("advantage_estimator", "plugins", "max_staleness", "use_rollout_logprobs", "lora_rank"),
    *("resource", "fully_async", "hybrid", "rollout_backend", "agent_env", "agent_command"),
    *("loss_type", "global_batch_size", "loss_aggregation"),
    *("rollout_top_p", "rollout_top_k", "train_backend", "sglang_engine_kinds"),
    *("openenv_url", "verifiers_env"),
)
_FIELDS: dict[str, Any] = TrainConfig.model_fields
_CAUSE_FIELDS: dict[str, Any] = {name: (_FIELDS[name].annotation, _FIELDS[name]) for name in _CAUSES}
_Causes = create_model("_Causes", **_CAUSE_FIELDS)


def with_derived(layers: list[Layer], *, resumes: bool) -> list[Layer]:
    """Add the derived defaults. A stored run keeps its own, unless a later layer changes what they follow from."""
    plugins = _causes(layers)["plugins"]
    layers = [_with_plugins(layer, plugins) if layer.run_format else layer for layer in layers]
    before = [_implied_by([layer], plugins) if layer.run_format else {} for layer in layers]
    layers = [
        _from_format_1(layer, old) if layer.run_format == 1 else layer
        for layer, old in zip(layers, before, strict=True)
    ]
    layers = [_with_its_own_objective(layer) if layer.run_format else layer for layer in layers]
    if not resumes:
        layers = [layer.without(layer.defaults & FROM_THE_MODEL) for layer in layers]
    now = _implied_by(layers, plugins)
    return [
        Layer.of_defaults(now, "the defaults that follow from other settings"),
        *(
            layer.without({key for key in layer.defaults if old.get(key) != now.get(key)})
            for layer, old in zip(layers, before, strict=True)
        ),
    ]


def _with_plugins(stored: Layer, plugins: tuple[str, ...]) -> Layer:
    """With other plugins, a built-in name may mean another algorithm than the one whose defaults were stored.

    The earlier plugins are left out as well, since importing them would register theirs again.
    """
    causes = _causes([stored])
    if causes["advantage_estimator"] not in BUILT_IN or causes["plugins"] == plugins:
        return stored
    outdated = stored.defaults & ((AlgorithmConfig.model_fields.keys() | _FROM_THE_ALGORITHM) - FROM_THE_MODEL)
    return stored.without({"plugins", *outdated})


def _implied_by(layers: list[Layer], plugins: tuple[str, ...]) -> dict[str, Any]:
    causes = _causes(layers)
    return TrainConfig.implied_defaults(causes | {"plugins": [*causes["plugins"], *plugins]})


def _causes(layers: list[Layer]) -> dict[str, Any]:
    """Validate these on their own, because the other settings may be valid only with the derived values."""
    layers = [
        layer.without(layer.defaults & {"loss_aggregation"}) for layer in layers
    ]  # Only a chosen one is a cause.
    return dict(resolve(_Causes, *(layer.without(layer.values.keys() - set(_CAUSES)) for layer in layers)))


def _with_its_own_objective(stored: Layer) -> Layer:
    """A run from before sampling masks trained over the whole vocabulary, and goes on so."""
    if "keep_sampling_mask" in stored.values:
        return stored
    values = stored.values | {"keep_sampling_mask": False}
    return replace(stored, values=values, defaults=stored.defaults | {"keep_sampling_mask"})


def _from_format_1(stored: Layer, implied: Mapping[str, Any]) -> Layer:
    """Format 1 does not say what was chosen, so a value counts as chosen unless it is what a run would get anyway."""
    values = stored.values | DataConfig.upgrade_format_1(stored.values)
    usual = {key: field.get_default(call_default_factory=True) for key, field in _FIELDS.items()} | dict(implied)
    del usual["rollout_max_response_len"]  # In format 1 it did not depend on the model, so keep the stored value.
    usual = to_jsonable_python(usual, fallback=str)
    defaults = {key for key in usual if values.get(key) == usual[key]} | (values.keys() - stored.values.keys())
    return replace(stored, values=values, defaults=frozenset(defaults))
