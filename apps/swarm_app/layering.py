"""Which settings a run gets: the quickstart's or a resumed run's, under a file's and the caller's."""

from pathlib import Path

from runkit import Layer, UsageError, WandbConfig, home_expanded, read_config, resolve, resumed_config
from swarm_app import gsp_rl
from swarm_app.config import BUILTIN, OutsideConfig, RunConfig, SwarmConfig
from swarm_app.inheritance import from_fine_tuned_run, from_loaded_run

QUICKSTART = Path(__file__).parent / "quickstart.yaml"

_LENGTHS = {"num_steps", "num_episodes"}
# What to do this time, as opposed to what the run is.
INVOCATION = {"save", "load", "overwrite", "checkpoint", "dry_run", "eval_only", "baseline"}
INVOCATION |= {"export_onnx", "export_only"}
# The rest shape the networks, the stored experience or the episodes under way.
_FREE_ON_RESUME = {
    *RunConfig.model_fields,
    *OutsideConfig.model_fields,
    *WandbConfig.model_fields,
    "callbacks",
    *("lr", "alpha", "beta", "gsp_lr", "lr_decay_steps", "weight_decay", "max_grad_norm", "huber", "device"),
    *("batch_size", "learn_every", "importance_exponent", "replace_target_counter", "tau", "update_actor_iter"),
    *("warmup", "epsilon", "eps_min", "eps_dec", "noise", "burn_in", "gsp_batch_size", "gsp_learning_frequency"),
}


def compose(file: Path | Layer | None, given: Layer) -> SwarmConfig:
    layers = [read_config(home_expanded(file)) if isinstance(file, Path) else file, given] if file else [given]
    stated = {key: value for layer in layers for key, value in layer.values.items()}
    if resumed := resumed_config(stated):
        layers.insert(0, from_loaded_run(resumed, stated))
    elif stated.get("fine_tune"):
        layers.insert(0, from_fine_tuned_run(stated))
    elif not file and stated.get("simulator", BUILTIN) == BUILTIN:
        layers.insert(0, read_config(QUICKSTART))
    if file:
        layers[-2] = gsp_rl.translated(layers[-2], layers[:-2], given)
    config = resolve(SwarmConfig, *_with_one_length(layers))
    if resumed and config.trains:
        _check_resumable(config, resolve(SwarmConfig, layers[0]))
    return config


def storable(config: SwarmConfig) -> SwarmConfig:
    """The settings that repeat the run, into any folder."""
    return config.model_copy(update={key: SwarmConfig.model_fields[key].default for key in INVOCATION})


def _with_one_length(layers: list[Layer]) -> list[Layer]:
    """The last layer that gives the run's length decides its unit too."""
    last = max((index for index, layer in enumerate(layers) if any(map(layer.values.get, _LENGTHS))), default=0)
    earlier = [
        Layer({key: value for key, value in layer.values.items() if key not in _LENGTHS}, layer.origin)
        for layer in layers[:last]
    ]
    return earlier + layers[last:]


def _check_resumable(config: SwarmConfig, before: SwarmConfig) -> None:
    if config.is_sweep != before.is_sweep:
        raise UsageError(
            f"load: {config.load} holds {'a sweep' if before.is_sweep else 'one run'}, and cannot go on as the other "
            f"kind. To start anew with its settings, use --config {config.load}/config.yaml in place of --load."
        )
    if config.is_sweep:  # Its runs are checked one by one.
        return
    for key in SwarmConfig.model_fields:
        if key not in _FREE_ON_RESUME and getattr(config, key) != getattr(before, key):
            raise UsageError(
                f"{key}: {config.load} was trained with {getattr(before, key)}, which a resumed run cannot change. "
                f"For a new run with its settings, use --config {config.load}/config.yaml in place of --load, "
                f"or --fine-tune {config.load} to start from its networks too."
            )
