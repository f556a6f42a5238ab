"""Defaults that follow from the model and its chat template. A resumed run keeps the ones that it has."""

from datetime import date
from pathlib import Path
from typing import Any

from relax_app.config import TrainConfig
from relax_app.derived import LORA_LR
from relax_backends.model.peft_adapter import adapter_settings
from relax_rollout.chat.template import date_in
from relax_rollout.chat.turns import EndOfTurn
from runkit import Layer, read_samples, resolve
from runkit.layers import with_chosen
from runkit.ownership import CONFIG
from runkit.samples import sample_steps

THINKING_RESPONSE_LEN = 8192
_THINKING = ("<think>", "</think>", "[THINK]", "<|channel|>analysis")


def with_adapter_defaults(config: TrainConfig) -> TrainConfig:
    """Training goes on from an adapter at its own rank and scale."""
    if "lora_rank" in config.model_fields_set and not config.lora_rank:
        return config
    implied = {} if config.destination.loads_a_run else adapter_settings(config.hf_checkpoint)
    return _with_defaults(config, **implied, lr=LORA_LR) if implied else config


def with_template_defaults(config: TrainConfig, chat_template: object) -> TrainConfig:
    template, resumed = str(chat_template), config.load if config.destination.loads_a_run else None
    implied: dict[str, Any] = {}
    if config.chat_template_date is None and "strftime_now" in template:
        implied["chat_template_date"] = _date_of(resumed) if resumed else date.today()
    turned_off = False in (config.apply_chat_template, config.apply_chat_template_kwargs.get("enable_thinking"))
    if any(marker in template for marker in _THINKING) and not (turned_off or resumed):
        # Within the usual limit such a model would reach no answer, and so earn no reward.
        implied["rollout_max_response_len"] = THINKING_RESPONSE_LEN
    return _with_defaults(config, **implied)


def with_end_of_turn(config: TrainConfig, end: EndOfTurn, model_stops: frozenset[int]) -> TrainConfig:
    """The template's end of turn stops a reply, besides any stops that the user chose."""
    ids = sorted(end.token_ids - model_stops - set(config.rollout_stop_token_ids))
    texts = [end.text] if end.text and end.text not in config.rollout_stop else []
    stops = {
        "rollout_stop_token_ids": (*config.rollout_stop_token_ids, *ids),
        "rollout_stop": (*config.rollout_stop, *texts),
    }
    return with_chosen(config.model_copy(update=stops), config.model_fields_set)


def _with_defaults(config: TrainConfig, **implied: Any) -> TrainConfig:
    changes = {key: value for key, value in implied.items() if key not in config.model_fields_set}
    if changes:  # They must fit the other settings too.
        resolve(TrainConfig, Layer(dict(config), "the settings"), Layer(changes, config.hf_checkpoint))
    return with_chosen(config.model_copy(update=changes), config.model_fields_set)


def _date_of(run: Path) -> date:
    """A run in format 1 did not store the date, but its samples hold the prompts that were rendered with it."""
    rows = [row for step in sample_steps(run)[:1] for row in read_samples(run, step)]
    found = (date_in(str(row.get("prompt"))) for row in rows)
    return next(filter(None, found), date.fromtimestamp((run / CONFIG).stat().st_mtime))
