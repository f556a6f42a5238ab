"""The settings of `--fine-tune`: which checkpoint it names, and what a new run takes from that run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from relax_app.config import TrainConfig
from relax_app.grid import grid_keys
from relax_app.scores import best_step
from relax_core import InputError
from runkit import CONFIG, Checkpoints, Layer, UsageError, check_is_run, home_expanded, read_config, split_checkpoint

START = "start"
"""The folder of a run that holds the weights that it was fine-tuned from."""
_KEYS = ("fine_tune", "fine_tune_checkpoint")
# These say which model it is, and how it was taught to read a prompt and end a reply.
_INHERITED = frozenset(
    {
        *("hf_checkpoint", "adapter_base", "rollout_stop_token_ids"),
        *("chat_template", "apply_chat_template", "apply_chat_template_kwargs"),
    }
)


def with_checkpoint_named(layers: list[Layer], stated: Mapping[str, Any], *, strict: bool) -> list[Layer]:
    """Turn a checkpoint's path, and a --checkpoint that has no other use, into `fine_tune_checkpoint`."""
    if not stated.get("fine_tune"):
        return layers
    layers = list(map(_with_path_split, layers))
    loads_another = stated.get("load") and _folder(stated["load"]) != _folder(stated.get("save"))
    if strict and "checkpoint" in stated and not (loads_another or any(map(stated.get, ("eval_only", "export_only")))):
        is_named = any("fine_tune_checkpoint" in layer.chosen for layer in layers)
        if not stated.get("save_hf"):
            layers = [_renamed(layer, "checkpoint", "fine_tune_checkpoint") for layer in layers]
        elif not is_named and stated["checkpoint"] != "last":
            raise InputError(
                "checkpoint: with --save-hf it chooses what to export. Say which checkpoint of --fine-tune to start "
                "from with --fine-tune-checkpoint."
            )
    # A step's number means nothing in another run.
    last = max(index for index, layer in enumerate(layers) if "fine_tune" in layer.values)
    return [
        layer.without(_KEYS) if index < last and layer.chosen.get("fine_tune") and _step_in(layer.values) else layer
        for index, layer in enumerate(layers)
    ]


def without_fine_tune(layers: list[Layer], stored: Layer, *, trains: bool) -> list[Layer]:
    """A loaded run has its own start. The command that began it may be repeated, but not with another start."""
    run, step = stored.values.get("fine_tune"), _step_in(stored.values)
    for layer in layers if trains else layers[-1:]:
        given, given_step = layer.chosen.get("fine_tune"), _step_in(layer.chosen)
        is_other_run = given and not (run and _folder(given) == _folder(run))
        if is_other_run or (step and given_step and given_step != step):
            began = f"{run}, at step {step}" if run else "no other run"
            raise InputError(
                f"{layer.origin}: fine_tune starts a new run, and {Path(stored.origin).parent} began from {began}. "
                "Leave out one of --fine-tune and --load."
            )
    return [layer.without(_KEYS) for layer in layers]


def with_source_model(layers: list[Layer], *, strict: bool) -> list[Layer]:
    """Put the model of the run to fine-tune under these layers. Unless `strict`, that run may be gone."""
    stated = {key: value for layer in layers for key, value in layer.values.items()}
    if not stated.get("fine_tune"):
        return layers
    run = split_checkpoint(home_expanded(str(stated["fine_tune"])))[0]
    if not (strict or (run / CONFIG).is_file()):
        return layers
    layers = [layer.without(layer.defaults & _INHERITED) for layer in layers]
    values = {key: value for key, value in source_settings(run).items() if key in _INHERITED}
    if any("hf_checkpoint" in layer.values for layer in layers):
        values.pop("adapter_base", None)
    return [Layer.of_defaults(values, str(run / CONFIG)), *layers]


def source_settings(run: Path) -> dict[str, Any]:
    try:
        check_is_run(run)
    except UsageError as error:
        raise InputError(f"fine_tune: {error}. For a model's folder, use --hf-checkpoint.") from None
    settings = read_config(run / CONFIG).values
    if "hf_checkpoint" not in settings:
        raise InputError(f"fine_tune: {run} is not a run of train-llm.")
    if any(map(settings.get, ("seeds", "grid", "tests"))):
        raise InputError(f"fine_tune: {run} holds a sweep. Name one of the folders in its runs/.")
    if settings.get("eval_only"):
        raise InputError(f"fine_tune: {run} holds an evaluation, and no weights.")
    return settings


def with_step_pinned(sweep: TrainConfig) -> TrainConfig:
    """All the runs of a sweep start from one step, even if the run that they fine-tune trains on meanwhile."""
    if not sweep.fine_tune or sweep.destination.loads_a_run or grid_keys(sweep).intersection(_KEYS):
        return sweep
    step = Checkpoints(sweep.fine_tune).choose(sweep.fine_tune_checkpoint, best_step)
    return sweep.model_copy(update={"fine_tune_checkpoint": str(step)})


def check_source_is_safe(config: TrainConfig) -> None:
    run, save = config.fine_tune, config.save
    if run and save and not config.destination.loads_a_run and run.resolve().is_relative_to(save.resolve()):
        raise InputError(f"save: {save} holds the run to --fine-tune. The new run needs another folder.")


def _with_path_split(layer: Layer) -> Layer:
    if not isinstance(path := layer.chosen.get("fine_tune"), str | Path) or not path:
        return layer
    run, step = split_checkpoint(home_expanded(path))
    if step is None:
        return layer
    if str(layer.chosen.get("fine_tune_checkpoint", step)) != str(step):
        raise InputError(f"{layer.origin}: fine_tune names step {step}, so leave out fine_tune_checkpoint.")
    values = layer.values | {"fine_tune": str(run), "fine_tune_checkpoint": str(step)}
    return replace(layer, values=values, defaults=layer.defaults.difference(_KEYS))


def _renamed(layer: Layer, old: str, new: str) -> Layer:
    if old not in layer.chosen:
        return layer
    if str(layer.chosen.get(new, layer.values[old])) != str(layer.values[old]):
        raise InputError(f"{layer.origin}: fine_tune is given two checkpoints. Leave out {old}.")
    values = layer.without([old]).values | {new: layer.values[old]}
    return replace(layer, values=values, defaults=layer.defaults - {new})


def _step_in(values: Mapping[str, Any]) -> int | None:
    which = str(values.get("fine_tune_checkpoint"))
    return int(which) if which.isdecimal() else None


def _folder(path: object) -> Path:
    return home_expanded(str(path)).resolve()
