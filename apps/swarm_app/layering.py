"""Which settings a run gets: the task's defaults, under an earlier run's, a file's and the caller's."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from runkit import Layer, UsageError, WandbConfig, home_expanded, read_config, resolve, resumed_config
from runkit.layers import with_chosen
from runkit.secrets import masked, require_variables
from swarm_app import gsp_rl
from swarm_app.code_paths import CODE_KEYS, absolute_arms, absolute_paths, was_moved
from swarm_app.config import ARGOS, BUILTIN, OutsideConfig, RunConfig, SwarmConfig
from swarm_app.defaults import TASK_KEYS, learner_for, task_defaults
from swarm_app.feasibility import check_movable
from swarm_app.inheritance import TD3_RATES, from_fine_tuned_run, from_loaded_run, from_repeated_run
from swarm_app.schedules import SCHEDULE_KEYS, schedules_for
from swarm_app.unused import unused_settings

if TYPE_CHECKING:
    from gsp_agents import Spec

DERIVED = TASK_KEYS | SCHEDULE_KEYS | TD3_RATES
"""Unless chosen, these follow from the task, the learner and the run's length."""

# What to do this time, as opposed to what the run is.
INVOCATION = {"save", "load", "overwrite", "checkpoint", "dry_run", "eval_only", "baseline"}
INVOCATION |= {"export_onnx", "export_only"}
# Giving one of a pair withdraws both from the layers beneath.
_ALTERNATIVES = (
    {"num_steps", "num_episodes"},
    {"lr_decay_steps", "lr_decay_episodes"},
    {"eps_dec", "eps_decay_episodes"},
)
# The rest shape the networks, the stored experience or the episodes under way.
_FREE_ON_RESUME = {
    *RunConfig.model_fields,
    *OutsideConfig.model_fields,
    *WandbConfig.model_fields,
    *SCHEDULE_KEYS,
    "callbacks",
    *("lr", "alpha", "beta", "gsp_lr", "weight_decay", "max_grad_norm", "huber", "device"),
    *("batch_size", "learn_every", "importance_exponent", "replace_target_counter", "tau", "update_actor_iter"),
    *("epsilon", "eps_min", "noise", "burn_in", "gsp_batch_size", "gsp_learning_frequency"),
}


def compose(file: Path | Layer | None, given: Layer, *, strict: bool = True) -> SwarmConfig:
    """If `strict`, a setting that was chosen for this invocation and has no effect is refused."""
    written = read_config(home_expanded(file)) if isinstance(file, Path) else file or Layer({}, "no file")
    given, stated = _with_absolute_arms(given), written.values | given.values
    earlier: list[Layer] = []
    if resumed := resumed_config(stated):
        earlier = [from_loaded_run(resumed, stated)]
    elif stated.get("fine_tune"):
        earlier = [from_fine_tuned_run(stated)]
    if is_foreign := gsp_rl.is_its_file(written):
        written = gsp_rl.translated(written, earlier, given)
    elif written.run_format or written.derived:
        written = from_repeated_run(written, given.values, resumes=bool(resumed))
    else:
        written = _with_absolute_arms(written)

    layers = [*earlier, written, given]
    if is_foreign:
        layers.insert(0, gsp_rl.defaults(DERIVED))
    config = _completed(layers)
    require_variables(config.model_dump(mode="json"))
    if config.simulator == BUILTIN and not config.export_only:
        check_movable(config, continuous=config.continuous)
    if resumed and config.trains:
        _check_resumable(config, resolve(SwarmConfig, earlier[0]))
    if is_foreign:  # Such a file lists every key, so it has not chosen those that go unused.
        config = with_chosen(config, config.model_fields_set - (unused_settings(config).keys() - given.values.keys()))
    if not strict or config.grid or config.tests:  # Another arm or a test may use what one does not.
        return config
    own_file = {} if is_foreign or written.run_format else written.chosen
    _refuse_unused(config, earlier, Layer(own_file, written.origin), given)
    return config.asked_for({*own_file, *given.values})


def fitted(config: SwarmConfig, spec: "Spec") -> SwarmConfig:
    """Only the handshake tells whether an ARGoS simulator plays the transport task, which the defaults assume."""
    if config.simulator != ARGOS or spec.transport or config.fine_tune or config.destination.loads_a_run:
        return config
    layer = Layer.of_config(config, "the settings", DERIVED)
    general = _completed([layer.without(layer.derived)], transport=False).asked_for(config.asked)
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


def _with_absolute_arms(layer: Layer) -> Layer:
    return replace(layer, values=absolute_arms(layer.values))


def _completed(layers: list[Layer], *, transport: bool | None = None) -> SwarmConfig:
    """The config, with defaults beneath the layers. Each kind of default follows from those before it."""
    defaults: dict[str, Any] = {}

    def resolved() -> SwarmConfig:
        return resolve(SwarmConfig, *_without_superseded([Layer.of_defaults(defaults, "the defaults"), *layers]))

    stated = {key: value for layer in layers for key, value in layer.values.items()}
    # Only these are checked yet, as the others may be valid only beside the task's defaults.
    deciding = {"simulator", "simulator_arguments", "hidden_observations", "learning_scheme"}
    task = resolve(SwarmConfig, *(layer.without(layer.values.keys() - deciding) for layer in layers))
    if "learning_scheme" not in stated:
        defaults["learning_scheme"] = learner_for(task)
        task = task.model_copy(update=defaults)
    defaults |= task_defaults(task, transport=task.has_transport_settings if transport is None else transport)
    config = resolved()
    defaults |= schedules_for(config)
    if config.learning_scheme == "TD3":
        defaults |= dict.fromkeys(TD3_RATES, config.lr)
    return resolved()


def _without_superseded(layers: list[Layer]) -> list[Layer]:
    """The last layer that gives a length or a schedule decides its unit too."""
    for keys in _ALTERNATIVES:
        giving = [
            index
            for index, layer in enumerate(layers)
            # A stored run spells out both, and if both are unset then that is what it ran with.
            if any(layer.values.get(key) is not None for key in keys) or keys <= layer.values.keys()
        ]
        layers = [
            layer.without(keys) if giving and index < giving[-1] else layer for index, layer in enumerate(layers)
        ]
    return layers


def _refuse_unused(config: SwarmConfig, earlier: list[Layer], file: Layer, given: Layer) -> None:
    """A value that changes nothing passes. So does a key of the file that a flag has put out of use."""
    values = masked(absolute_paths(config.model_dump(mode="json")))
    problems = []
    for key, unused in sorted(unused_settings(config).items()):
        layer = given if key in given.values else file
        if key not in layer.values or values[key] is None or values[key] is False:
            continue
        if layer is file and (given.values.keys() & set(unused.decided_by) or not config.changed([key])):
            continue
        if key == "save" and config.destination.resumes_in_place:
            continue
        if values[key] != _unless_chosen(key, config, earlier):
            problems.append(f"{layer.origin}: {key} has no effect {unused.reason}. Leave it out.")
    if problems:
        raise UsageError("\n".join(problems))


def _unless_chosen(key: str, config: SwarmConfig, earlier: list[Layer]) -> Any:
    values: Mapping[str, Any] = task_defaults(config, transport=config.has_transport_settings)
    if earlier and key in earlier[0].values:
        values = masked(absolute_paths(earlier[0].values))
    return to_jsonable_python(values.get(key, SwarmConfig.model_fields[key].default))


def _check_resumable(config: SwarmConfig, before: SwarmConfig) -> None:
    if config.is_sweep != before.is_sweep:
        raise UsageError(
            f"load: {config.load} holds {'a sweep' if before.is_sweep else 'one run'}, and cannot go on as the other "
            f"kind. To start anew with its settings, use --config {config.load}/config.yaml in place of --load."
        )
    if config.is_sweep:  # Its runs are checked one by one.
        return
    now, then = (masked(absolute_paths(each.model_dump(mode="json"))) for each in (config, before))
    for key in SwarmConfig.model_fields:
        if key in _FREE_ON_RESUME or now[key] == then[key]:
            continue
        if not (key in CODE_KEYS and was_moved(key, then[key], now[key])):
            raise UsageError(
                f"{key}: {config.load} was trained with {then[key]}, which a resumed run cannot change. "
                f"For a new run with its settings, use --config {config.load}/config.yaml in place of --load, "
                f"or --fine-tune {config.load} to start from its networks too."
            )
