"""Which settings a run gets: derived defaults, under a resumed run's, a file's and the caller's."""

import os.path
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from relax_app.config import TrainConfig
from relax_app.derived import with_derived
from relax_app.fine_tune import with_checkpoint_named, with_source_model, with_step_pinned, without_fine_tune
from relax_app.foreign_flags import is_foreign, translated
from relax_app.grid import set_by_every_arm, varied_keys, with_absolute_arms
from relax_app.unused_settings import refuse_unused
from relax_backends import ROLLOUT_BACKENDS, TRAIN_BACKENDS
from relax_core import InputError, absolute_function, absolute_module
from relax_rollout import EMPTY, AgentConfig, DataConfig, RewardConfig
from runkit import Layer, home_expanded, read_config, require_variables, resolve, resumed_config, with_chosen

QUICKSTART = Path(__file__).parent / "quickstart.yaml"

_QUICKSTART_LORA_LR = 3e-4
_REQUIRED = ("hf_checkpoint", "prompt_data", "fine_tune")
# With any of these the job is the user's own, and inherits nothing from the quickstart.
_OWN_TASK = (
    *("prompt_data", "agent_tools", "agent_env", "custom_generate_function_path", "agent_command"),
    *("mcp_servers", "openenv_url", "verifiers_env", "fine_tune"),
)
# These suit a generated task, and would silently spoil training on other data.
_LENGTH_CAPS = ("rollout_max_prompt_len", "rollout_max_response_len", "eval_max_response_len")
_TASK_SETTINGS = ("eval_prompt_data", "rm_type", *_LENGTH_CAPS)
# Giving one setting of a group drops the group's others from earlier layers.
_ALTERNATIVES = (
    ("num_rollout", "num_epoch"),
    ("rm_type", "custom_rm_path", "reward_parts"),
    ("opd_teacher_load", "opd_teacher_url"),
    ("genrm_model_path", "genrm_url"),
)
_FUNCTIONS = ("custom_rm_path", "dynamic_sampling_filter_path", "prompt_sampler", "on_unhealthy")
# Unknown keys with these prefixes are passed to that library, through megatron_options or sglang_options.
_PASSED_THROUGH = ("megatron_", "sglang_")
_TRAINING_ADDRESSES = {"opd_teacher_url", "ray_address", "bus_options"}
# Runs of 0.1.0 stored these switches.
_RETIRED = {"cuda_graphs", "sparse_attention", "pinned_offload"}
# A flag that changes one of these may leave a file's other settings with nothing to act on.
FILE_PREMISES = {
    *("hf_checkpoint", "lora_rank", "prompt_data", "eval_prompt_data", "eval_only", "rm_type", "custom_rm_path"),
    *("device", "resource", "train_backend", "rollout_backend", "sglang_urls", "tensor_model_parallel_size"),
    *("loss_type", "fine_tune", "dtype", "use_tis", "max_staleness", "use_rollout_logprobs"),
}
# These say what this invocation does, and are not stored with the run.
INVOCATION = (
    *("save", "load", "overwrite", "save_hf", "checkpoint", "allow_data_change"),
    *("eval_only", "export_only", "dry_run"),
)


def is_beyond_the_schema(name: str) -> bool:
    """Whether `compose` handles a setting of this name although the schema lacks it."""
    return name.startswith(_PASSED_THROUGH) or is_foreign(name) or name in _RETIRED


def compose(file: Path | Layer | None, given: Layer, *, strict: bool = True) -> TrainConfig:
    """If `strict`, a chosen setting that has no effect is refused, and so is a secret that is missing."""
    layers = [read_config(home_expanded(file)) if isinstance(file, Path) else file, given] if file else [given]
    layers = list(map(without_retired, layers))
    # Another trainer's script may hold settings that do nothing, there or here.
    written_elsewhere = {str(QUICKSTART), *(layer.origin for layer in layers if any(map(is_foreign, layer.values)))}
    layers = [translated(layer, _merged(layers)) for layer in layers]
    layers = with_checkpoint_named(layers, _merged(layers), strict=strict)
    stated = _merged(layers)
    # A sweep's own config must be valid too, so it borrows the required settings that it leaves to the grid.
    from_grid = {key: value for key, value in set_by_every_arm(stated.get("grid")).items() if key in _REQUIRED}
    stored = without_retired(read_config(path)) if (path := resumed_config(stated)) else None
    if stored:
        trains = not (stated.get("eval_only") or stated.get("export_only"))
        layers = [stored, *without_fine_tune(layers, stored, trains=trains)]
    elif not file and not _is_own_job(from_grid | stated):
        layers.insert(0, _quickstart(stated))
    layers.insert(0, Layer.of_defaults(from_grid, "grid"))
    layers = [_with_options_gathered(layer) for layer in layers]
    layers = [_without_superseded(layer, _merged(layers[index + 1 :])) for index, layer in enumerate(layers)]
    layers = with_derived(layers, resumes=stored is not None)
    layers = layers if stored else with_source_model(layers, strict=strict)
    config = resolve(TrainConfig, *layers, *_merged_options(layers))
    if not strict:
        return config.inheriting(config.model_fields_set)
    if stored and config.trains:
        config.check_same_kind(loads_a_sweep=any(map(stored.values.get, ("seeds", "grid", "tests"))))
        if (before := stored.values.get("loss_type", "policy_loss")) != config.loss_type:
            raise InputError(
                f"loss_type: {config.load} is a run of {before}. To go on with {config.loss_type}, start a new run "
                f"from its weights, with --fine-tune {config.load} in place of --load."
            )
    inherited = _inherited(config, layers, written_elsewhere)
    refuse_unused(config.inheriting(inherited), layers, varied_keys(config))
    if file and given.values.keys() & FILE_PREMISES:
        inherited |= layers[-2].values.keys() - given.values.keys()
    if not config.export_only:
        require_variables(config.model_dump(mode="json", exclude=None if config.trains else _TRAINING_ADDRESSES))
    if config.is_sweep:
        config = with_step_pinned(with_absolute_arms(config, _absolute_paths))
    return config.inheriting(inherited)


def storable(config: TrainConfig) -> TrainConfig:
    """The settings that repeat the run from any working directory, into any folder."""
    changes = _absolute_paths(config) | {name: TrainConfig.model_fields[name].default for name in INVOCATION}
    # An evaluation's settings are checked as such, since they may have nothing to train on.
    stored = TrainConfig.model_validate(config.model_dump() | changes | {"eval_only": config.eval_only})
    stored = stored.model_copy(update={"eval_only": False})
    return with_chosen(stored, config.model_fields_set - set(INVOCATION))


def _absolute_paths(config: TrainConfig) -> dict[str, Any]:
    """Every setting that may hold a path, with the value that means the same from any working directory."""
    changes: dict[str, Any] = {}
    for part in (DataConfig, RewardConfig, AgentConfig):
        changes |= part.part_of(config).absolute_paths()
    for name in ("hf_checkpoint", "adapter_base", "ref_load", "critic_load", "opd_teacher_load", "chat_template"):
        is_local = (value := getattr(config, name)) and home_expanded(value).exists()  # If not, it is a hub name.
        changes[name] = str(home_expanded(value).resolve()) if is_local else value
    changes["fine_tune"] = config.fine_tune and Path(os.path.abspath(home_expanded(config.fine_tune)))  # noqa: PTH100
    for name in _FUNCTIONS:
        changes[name] = (value := getattr(config, name)) and absolute_function(value)
    for name in ("megatron_python", "sglang_python"):
        # Do not resolve the link, because its target is outside the virtual environment.
        python = getattr(config, name)
        changes[name] = str(home_expanded(python).absolute()) if python and "/" in python else python
    return changes | {"plugins": [absolute_module(plugin) for plugin in config.plugins]}


def _inherited(config: TrainConfig, layers: list[Layer], written_elsewhere: set[str]) -> set[str]:
    """The settings that this invocation did not ask for, or gave only the value that they would have had anyway."""
    names, stored = set(), _merged([layer for layer in layers if layer.run_format])
    for name, layer in {key: each for each in layers for key in each.values}.items():
        unasked = [TrainConfig.model_fields[name].get_default(call_default_factory=True)]
        unasked += [stored[name]] if name in stored else []
        changes_nothing = to_jsonable_python(getattr(config, name)) in to_jsonable_python(unasked, fallback=str)
        if changes_nothing or layer.run_format or layer.origin in written_elsewhere:
            names.add(name)
    return names


def without_retired(layer: Layer) -> Layer:
    if (named := sorted(_RETIRED & layer.values.keys())) and not layer.run_format:
        raise InputError(
            f"{layer.origin}: leave out {named[0]}. It is on by default on a GPU, unless --kernels is reference."
        )
    return layer.without(_RETIRED)


def _is_own_job(stated: dict[str, Any]) -> bool:
    evaluates_own_sets = stated.get("eval_only") and stated.get("eval_prompt_data")
    return bool(evaluates_own_sets or _is_offline(stated) or any(map(stated.get, _OWN_TASK)))


def _is_offline(stated: dict[str, Any]) -> bool:
    return stated.get("loss_type") not in (None, "policy_loss")


def _quickstart(stated: dict[str, Any]) -> Layer:
    layer = read_config(QUICKSTART)
    return replace(layer, values=layer.values | {"lr": _QUICKSTART_LORA_LR}) if stated.get("lora_rank") else layer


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
    return replace(layer, values=values)


def _merged_options(layers: list[Layer]) -> Iterator[Layer]:
    """Options override each other one by one, as settings do, and null removes one."""
    for key in (f"{prefix}options" for prefix in _PASSED_THROUGH):
        giving = [layer for layer in layers if key in layer.values]
        if giving and all(isinstance(layer.values[key], dict) for layer in giving):
            options = {name: value for layer in giving for name, value in layer.values[key].items()}
            yield replace(giving[-1], values={key: {k: v for k, v in options.items() if v is not None}})


def _without_superseded(layer: Layer, later: dict[str, Any]) -> Layer:
    dropped = {one for names in _ALTERNATIVES for one, other in permutations(names, 2) if later.get(other)}
    dropped |= AgentConfig.superseded(layer.values, later)
    if _is_offline(later) and not _is_offline(layer.values):
        dropped.update(["n_samples_per_prompt", "global_batch_size"])
    if "hf_checkpoint" in later and "adapter_base" in layer.defaults:
        dropped.add("adapter_base")
    for key, backends in (("train_backend", TRAIN_BACKENDS), ("rollout_backend", ROLLOUT_BACKENDS)):
        # Choosing a backend drops the settings of the others.
        others = [backend for backend in backends.values() if backend.name != later.get(key, backend.name)]
        dropped.update(name for backend in others for name in backend.settings)
    if _is_generated(task := layer.values.get("prompt_data")):
        data, eval_sets = later.get("prompt_data", task), later.get("eval_prompt_data")
        if layer.run_format and _is_in_mixture(task, data):
            dropped.update(_LENGTH_CAPS)  # The run still trains on its task, so it keeps the reward and evaluation.
        elif not _is_generated(data):
            dropped.update(_TASK_SETTINGS)
        elif data != task:
            dropped.add("eval_prompt_data")
        if later.get("eval_only") and isinstance(eval_sets, dict) and not all(map(_is_generated, eval_sets.values())):
            dropped.update(_LENGTH_CAPS)
    return layer.without(dropped)


def _is_in_mixture(path: object, prompt_data: object) -> bool:
    sources = prompt_data if isinstance(prompt_data, list) else []
    return any(path == (source.get("path") if isinstance(source, dict) else source) for source in sources)


def _is_generated(prompt_data: object) -> bool:
    return isinstance(prompt_data, str) and prompt_data.startswith("builtin:") and prompt_data != EMPTY
