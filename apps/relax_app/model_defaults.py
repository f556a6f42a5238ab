"""Settings that follow from the model's files, or that a resumed run keeps from its own."""

from datetime import date

from relax_app.config import TrainConfig
from relax_backends import LORA_LR, adapter_settings, model_settings, pinned_names
from relax_rollout import date_in
from runkit import CONFIG, Layer, read_config, read_samples, resolve, sample_steps


def pinned(config: TrainConfig) -> TrainConfig:
    """Pin each hub model to a commit, so that every process and a resume get the same. A loaded run keeps its own."""
    file = config.load / CONFIG if config.load else None
    earlier = read_config(file).values if file and file.is_file() else {}
    used = ("hf_checkpoint", "adapter_base") if config.export_only else model_settings()
    names = {setting: name for setting in used if (name := getattr(config, setting, None))}
    return config.with_derived(**pinned_names(names, earlier))


def with_adapter_defaults(config: TrainConfig) -> TrainConfig:
    """If the model is a LoRA adapter, train at its rank and alpha."""
    if config.destination.loads_a_run or ("lora_rank" in config.model_fields_set and not config.lora_rank):
        return config
    if not (implied := adapter_settings(config.hf_checkpoint)):
        return config
    changes = {key: value for key, value in (implied | {"lr": LORA_LR}).items() if key not in config.model_fields_set}
    if changes:  # Validate them against the other settings.
        resolve(TrainConfig, Layer(dict(config), "the settings"), Layer(changes, config.hf_checkpoint))
    return config.with_derived(**changes)


def with_stored_date(config: TrainConfig, chat_template: object) -> TrainConfig:
    """A run in format 1 did not store the date, but its samples hold the prompts that were rendered with it."""
    run = config.load if config.destination.loads_a_run else None
    if not run or config.chat_template_date or "strftime_now" not in str(chat_template):
        return config
    rows = [row for step in sample_steps(run)[:1] for row in read_samples(run, step)]
    found = filter(None, (date_in(str(row.get("prompt"))) for row in rows))
    return config.with_derived(chat_template_date=next(found, date.fromtimestamp((run / CONFIG).stat().st_mtime)))
