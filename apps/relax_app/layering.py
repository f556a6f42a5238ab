"""Which settings a run gets: an algorithm's defaults, under a resumed run's, a file's and the caller's."""

from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import Any

from relax_app.config import TrainConfig
from relax_app.foreign_flags import is_foreign, translated
from relax_backends import MegatronConfig, SglangConfig
from relax_core import get_algorithm
from relax_rollout import AgentConfig, DataConfig, RewardConfig
from runkit import Layer, home_expanded, read_config, resolve, resumed_config

QUICKSTART = Path(__file__).parent / "quickstart.yaml"

DERIVED = frozenset({"use_tis", "lr"})

# What suits a generated task and would quietly spoil training on other data.
_LENGTH_CAPS = ("rollout_max_prompt_len", "rollout_max_response_len", "eval_max_response_len")
_TASK_SETTINGS = ("eval_prompt_data", "rm_type", *_LENGTH_CAPS)
# Giving one of these withdraws an earlier layer's others.
_ALTERNATIVES = (
    ("num_rollout", "num_epoch"),
    ("rm_type", "custom_rm_path", "reward_parts"),
    ("opd_teacher_load", "opd_teacher_url"),
)
_FUNCTIONS = ("custom_rm_path", "dynamic_sampling_filter_path", "on_unhealthy")
# Other keys that begin so go to that library, by way of `PREFIXoptions`.
_PASSED_THROUGH = ("megatron_", "sglang_")
# Choosing the built-in backend withdraws an earlier layer's settings for the other.
_BACKENDS = {
    "train_backend": ("torch", MegatronConfig.model_fields),
    "rollout_backend": ("embedded", SglangConfig.model_fields),
}
# What to do this time, as opposed to what the run is.
_INVOCATION = ("save", "load", "overwrite", "save_hf", "checkpoint", "eval_only", "export_only", "dry_run")


def is_beyond_the_schema(name: str) -> bool:
    """Whether `compose` knows what to do with a setting of this name."""
    return name.startswith(_PASSED_THROUGH) or is_foreign(name)


def compose(file: Path | None, given: Layer) -> TrainConfig:
    layers = [read_config(home_expanded(file)), given] if file else [given]
    layers = [translated(layer, _merged(layers)) for layer in layers]
    stated = _merged(layers)
    if resumed := resumed_config(stated):
        layers.insert(0, read_config(resumed))
    elif (
        not file and not stated.get("prompt_data") and not (stated.get("eval_only") and stated.get("eval_prompt_data"))
    ):
        layers.insert(0, read_config(QUICKSTART))
    layers = [_with_options_gathered(layer) for layer in layers]
    layers = [_without_superseded(layer, _merged(layers[index + 1 :])) for index, layer in enumerate(layers)]
    layers += _merged_options(layers)
    config = resolve(TrainConfig, *layers)
    defaults = get_algorithm(config.advantage_estimator, config.plugins).defaults
    if config.max_staleness and not config.use_rollout_logprobs:
        defaults = {"use_tis": True, **defaults}  # Without a correction, stale samples would bias the gradient.
    layers = [_without_filled_in(layer, config) for layer in layers]
    return resolve(TrainConfig, Layer(dict(defaults), f"the defaults of {config.advantage_estimator}"), *layers)


def storable(config: TrainConfig) -> TrainConfig:
    """The settings that repeat the run from any working directory, into any folder."""
    changes: dict[str, Any] = {name: TrainConfig.model_fields[name].default for name in _INVOCATION}
    for part in (DataConfig, RewardConfig, AgentConfig):
        changes |= part.part_of(config).absolute_paths()
    for name in ("hf_checkpoint", "ref_load", "critic_load", "opd_teacher_load", "chat_template", *_FUNCTIONS):
        changes[name] = _absolute(getattr(config, name))
    for name in ("megatron_python", "sglang_python"):
        if (python := getattr(config, name)) and "/" in python:
            changes[name] = str(home_expanded(python).absolute())  # Resolving its link would leave its environment.
    changes["plugins"] = [_absolute(plugin) if plugin.endswith(".py") else plugin for plugin in config.plugins]
    if isinstance(changes["prompt_data"], list):
        for source in changes["prompt_data"]:
            source["custom_rm_path"] = _absolute(source.get("custom_rm_path"))
    return TrainConfig.model_validate(config.model_dump() | changes)


def _merged(layers: list[Layer]) -> dict[str, Any]:
    return {key: value for layer in layers for key, value in layer.values.items()}


def _with_options_gathered(layer: Layer) -> Layer:
    values = dict(layer.values)
    for prefix in _PASSED_THROUGH:
        options = values.get(f"{prefix}options", {})
        loose = [key for key in values if key.startswith(prefix) and key not in TrainConfig.model_fields]
        if isinstance(options, dict) and (options or loose):
            options = options | {key.removeprefix(prefix): values.pop(key) for key in loose}
            values[f"{prefix}options"] = {str(k).lstrip("-").replace("-", "_"): v for k, v in options.items()}
    return Layer(values, layer.origin)


def _merged_options(layers: list[Layer]) -> Iterator[Layer]:
    """Options override each other one by one, as settings do, and null withdraws one."""
    for key in (f"{prefix}options" for prefix in _PASSED_THROUGH):
        giving = [layer for layer in layers if key in layer.values]
        if giving and all(isinstance(layer.values[key], dict) for layer in giving):
            options = {name: value for layer in giving for name, value in layer.values[key].items()}
            yield Layer({key: {k: v for k, v in options.items() if v is not None}}, giving[-1].origin)


def _without_superseded(layer: Layer, later: dict[str, Any]) -> Layer:
    dropped = {one for names in _ALTERNATIVES for one, other in permutations(names, 2) if later.get(other)}
    dropped |= AgentConfig.superseded(layer.values, later)
    for key, (built_in, names) in _BACKENDS.items():
        if later.get(key) == built_in:
            dropped.update(names)
    if _is_generated(task := layer.values.get("prompt_data")):
        data, eval_sets = later.get("prompt_data", task), later.get("eval_prompt_data")
        if not _is_generated(data):
            dropped.update(_TASK_SETTINGS)
        elif data != task:
            dropped.add("eval_prompt_data")
        if later.get("eval_only") and isinstance(eval_sets, dict) and not all(map(_is_generated, eval_sets.values())):
            dropped.update(_LENGTH_CAPS)
    return _without(layer, dropped)


def _without_filled_in(layer: Layer, config: TrainConfig) -> Layer:
    """A run's config.yaml spells out every default, which would hide those of another algorithm chosen later."""
    earlier = layer.values.get("advantage_estimator")
    if earlier == config.advantage_estimator or not layer.values.keys() >= {"advantage_estimator", *_INVOCATION}:
        return layer
    plugins = [*layer.values.get("plugins", ()), *config.plugins]
    old, new = (get_algorithm(str(name), plugins).defaults for name in (earlier, config.advantage_estimator))
    usual = {key: field.default for key, field in TrainConfig.model_fields.items() if key in new} | dict(old)
    return _without(layer, {key for key, value in usual.items() if layer.values.get(key) == value})


def _without(layer: Layer, keys: set[str]) -> Layer:
    return Layer({key: value for key, value in layer.values.items() if key not in keys}, layer.origin)


def _is_generated(prompt_data: object) -> bool:
    return isinstance(prompt_data, str) and prompt_data.startswith("builtin:")


def _absolute(name: str | None) -> str | None:
    """A local path, or `file.py:function`, made absolute. Hub names and dotted names stay as they are."""
    if name is None:
        return None
    file, separator, function = name.partition(".py:")
    path = home_expanded(file + ".py" if separator else name)
    return f"{path.resolve()}{':' if separator else ''}{function}" if path.exists() else name
