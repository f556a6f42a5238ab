"""Merges a run's settings. From the lowest priority: the task's defaults, an earlier run, a file, the caller."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from gsp_agents import ExternalConfig, Spec
from runkit import (
    Layer,
    UsageError,
    WandbConfig,
    home_expanded,
    masked,
    read_config,
    require_variables,
    resolve,
    resumed_config,
    with_chosen,
)
from swarm_app import gsp_rl
from swarm_app.code_paths import CODE_KEYS, absolute_arms, absolute_paths, was_moved
from swarm_app.config import RunConfig, SwarmConfig
from swarm_app.defaults import SCHEDULE_KEYS, TASK_KEYS, rollout_length_for, schedules_for, task_defaults, world_count
from swarm_app.errors import as_usage_errors
from swarm_app.inheritance import TD3_RATES, from_fine_tuned_run, from_loaded_run, from_repeated_run
from swarm_app.learner_choice import default_learner, replay_settings, why_this_learner
from swarm_app.unused import unused_settings

DERIVED = TASK_KEYS | SCHEDULE_KEYS | TD3_RATES
"""Unless chosen, these follow from the task, the learner and the run's length."""

# These say what one invocation does. They are not stored with the run.
INVOCATION = {"save", "load", "overwrite", "checkpoint", "dry_run", "eval_only", "baseline"}
INVOCATION |= {"export_onnx", "export_c", "export_c_weights", "export_only"}
# A layer that sets one key of a pair overrides both in the layers below it.
_ALTERNATIVES = (
    {"num_steps", "num_episodes"},
    {"lr_decay_steps", "lr_decay_episodes"},
    {"eps_dec", "eps_decay_episodes"},
)
# Every other key shapes the networks, the replay buffer or the episodes under way, so a resume cannot change it.
_MAY_CHANGE_ON_RESUME = {
    *RunConfig.model_fields,
    *ExternalConfig.model_fields,
    *WandbConfig.model_fields,
    *SCHEDULE_KEYS,
    "callbacks",
    *("lr", "alpha", "beta", "gsp_lr", "lr_warmup_steps", "weight_decay", "max_grad_norm", "huber", "device"),
    *("batch_size", "learn_every", "importance_exponent", "replace_target_counter", "tau", "update_actor_iter"),
    *("epsilon", "eps_min", "noise", "burn_in", "gsp_batch_size", "gsp_learning_frequency"),
    *("ppo_epochs", "clip_range", "gae_lambda", "entropy_coef", "value_coef", "target_entropy", "compile"),
}


def compose(file: Path | Layer | None, given: Layer, *, strict: bool = True) -> SwarmConfig:
    """If `strict`, a setting that was chosen for this invocation and has no effect is refused."""
    written = read_config(home_expanded(file)) if isinstance(file, Path) else file or Layer({}, "no file")
    given, stated = absolute_arms(given), written.values | given.values
    earlier: list[Layer] = []
    if resumed := resumed_config(stated):
        earlier = [from_loaded_run(resumed, stated)]
    elif stated.get("fine_tune"):
        earlier = [from_fine_tuned_run(stated)]
    if is_gsp_rl := gsp_rl.is_gsp_rl_file(written):
        written = gsp_rl.translate(written, earlier, given)
    elif written.run_format or written.derived:
        written = from_repeated_run(written, given.values, resumes=bool(resumed))
    else:
        written = absolute_arms(written)

    layers = [*earlier, written, given]
    if is_gsp_rl:
        layers.insert(0, gsp_rl.defaults(DERIVED, layers))
    config = _with_defaults(layers)
    require_variables(config.model_dump(mode="json"))
    config.check_task()
    if not config.export_only:
        with as_usage_errors():
            config.make_simulator().check(continuous=config.continuous)
        if not config.grid:  # Its arms are checked one by one, and may set other sizes.
            config.check_covers_team_sizes("eval_episodes", config.episodes_evaluated)
    if resumed and config.trains:
        _check_resumable(config, resolve(SwarmConfig, earlier[0]))
    if is_gsp_rl:  # GSP-RL's files list every key, so the unused ones do not count as chosen.
        config = with_chosen(config, config.model_fields_set - (unused_settings(config).keys() - given.values.keys()))
    if not strict or config.grid or config.tests:  # In a sweep, a setting that one arm ignores may matter to another.
        return config
    own_file = {} if is_gsp_rl or written.run_format else written.chosen
    _refuse_unused(config, earlier, Layer(own_file, written.origin), given)
    return config.asked_for({*own_file, *given.values})


def fitted(config: SwarmConfig, spec: Spec) -> SwarmConfig:
    """Replaces the transport task's defaults if a simulator's handshake shows that it plays another task."""
    as_declared = spec.transport or not config.simulator_type.is_transport
    if as_declared or config.fine_tune or config.destination.loads_a_run:
        return config
    layer = Layer.of_config(config, "the settings", DERIVED)
    general = _with_defaults([layer.without(layer.derived)], transport=False).asked_for(config.asked)
    newly_unused = {"prox_filter_angle_deg", *unused_settings(general)} - {*unused_settings(config)}
    if keys := sorted(general.changed(config.asked & newly_unused)):
        raise UsageError(
            f"{', '.join(keys)}: no effect, as this simulator's robots lack the transport task's sensors. "
            "They get no mask, and no prediction without --gsp."
        )
    return general


def storable(config: SwarmConfig) -> SwarmConfig:
    """The settings that repeat the run from any working directory, into any folder."""
    changes = absolute_paths(dict(config)) | {key: SwarmConfig.model_fields[key].default for key in INVOCATION}
    return with_chosen(config.model_copy(update=changes), config.model_fields_set - INVOCATION)


def _with_defaults(layers: list[Layer], *, transport: bool | None = None) -> SwarmConfig:
    """Adds defaults below the layers: first the learner, then the task's defaults, then the schedules."""
    defaults: dict[str, Any] = {}

    def resolved() -> SwarmConfig:
        return resolve(SwarmConfig, *_without_superseded([Layer.of_defaults(defaults, "the defaults"), *layers]))

    stated = {key: value for layer in layers for key, value in layer.values.items()}
    # Validate only these for now, as the others may be valid only together with the task's defaults.
    deciding = {"simulator", "simulator_arguments", "hidden_observations", "learning_scheme", "continuous_actions"}
    task = resolve(SwarmConfig, *(layer.without(layer.values.keys() - deciding) for layer in layers))
    if "learning_scheme" not in stated:
        defaults["learning_scheme"] = default_learner(task, with_replay=bool(replay_settings(stated)))
        task = task.model_copy(update=defaults)
    defaults |= task_defaults(task, transport=transport)
    config = resolved()
    defaults |= schedules_for(config)
    if "num_worlds" in defaults:  # A short run gets few worlds, but each team size needs one.
        defaults["num_worlds"] = max(defaults["num_worlds"], len(config.team_sizes))
    if config.scheme.is_on_policy:
        defaults["rollout_length"] = rollout_length_for(resolved())
        # A row without an update in it would have no losses, and a speed that training does not have.
        config = resolved()
        defaults["log_interval"] = max(defaults["log_interval"], world_count(config) * config.rollout_length)
    if config.learning_scheme == "TD3":
        defaults |= dict.fromkeys(TD3_RATES, config.lr)
    return resolved()


def _without_superseded(layers: list[Layer]) -> list[Layer]:
    """The last layer that gives a length or a schedule decides its unit too."""
    for keys in _ALTERNATIVES:
        giving = [
            index
            for index, layer in enumerate(layers)
            # A stored run lists both keys. If both are unset, it ran without that schedule.
            if any(layer.values.get(key) is not None for key in keys) or keys <= layer.values.keys()
        ]
        layers = [
            layer.without(keys) if giving and index < giving[-1] else layer for index, layer in enumerate(layers)
        ]
    return layers


def _refuse_unused(config: SwarmConfig, earlier: list[Layer], file: Layer, given: Layer) -> None:
    """Allows a value that equals its default, and a key of the file that only a flag has made unused."""
    values = masked(absolute_paths(config.model_dump(mode="json")))
    problems = []
    for key, unused in sorted(unused_settings(config).items()):
        layer = given if key in given.values else file
        is_off = values[key] is False and key != "continuous_actions"  # There, false asks for discrete actions.
        if key not in layer.values or values[key] is None or is_off:
            continue
        if layer is file and (given.values.keys() & set(unused.decided_by) or not config.changed([key])):
            continue
        if key == "save" and config.destination.resumes_in_place:
            continue
        if values[key] != _inherited_value(key, config, earlier):
            why = why_this_learner(config) if unused.reason.startswith("under") else ""
            problems.append(f"{layer.origin}: {key} has no effect {unused.reason}{why}. Leave it out.")
    if problems:
        raise UsageError("\n".join(problems))


def _inherited_value(key: str, config: SwarmConfig, earlier: list[Layer]) -> Any:
    values: Mapping[str, Any] = task_defaults(config)
    if earlier and key in earlier[0].values:
        values = masked(absolute_paths(earlier[0].values))
    return to_jsonable_python(values.get(key, SwarmConfig.model_fields[key].default))


def _check_resumable(config: SwarmConfig, before: SwarmConfig) -> None:
    config.check_same_kind(loads_a_sweep=before.is_sweep)
    if config.is_sweep:  # Its runs are checked one by one.
        return
    now, then = (masked(absolute_paths(each.model_dump(mode="json"))) for each in (config, before))
    for key in SwarmConfig.model_fields:
        if key in _MAY_CHANGE_ON_RESUME or now[key] == then[key]:
            continue
        if not (key in CODE_KEYS and was_moved(key, then[key], now[key])):
            raise UsageError(
                f"{key}: {config.load} was trained with {then[key]}, which a resumed run cannot change. "
                f"For a new run with its settings, use --config {config.load}/config.yaml in place of --load, "
                f"or --fine-tune {config.load} to start from its networks too."
            )
