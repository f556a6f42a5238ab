"""A peft adapter that is given in place of a model. Imports without torch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from relax_backends.config import LoraConfig
from relax_backends.library_errors import as_input_error
from relax_backends.model.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHT_ENTRIES
from relax_backends.model.files import ModelFiles
from relax_core import InputError

# With any of these set, a layer computes more than its own output plus scale * B @ A @ x, or more is trained.
_UNSUPPORTED = """
    use_dora lora_bias modules_to_save rank_pattern alpha_pattern trainable_token_indices layer_replication
    alora_invocation_tokens use_qalora use_bdlora arrow_config kasa_config monteclora_config
"""
# These change the base model's weights as they initialise the adapter.
_BASE_CHANGING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


@dataclass(frozen=True, kw_only=True)
class PeftAdapter:
    files: ModelFiles
    base: str
    """The model that it was trained on, as a name for `ModelFiles.locate`. Empty if it names none."""
    rank: int
    alpha: float
    use_rslora: bool

    @classmethod
    def read(cls, files: ModelFiles, setting: str) -> Self | None:
        """None if these are not an adapter's files."""
        if not files.find([ADAPTER_CONFIG]):
            return None
        stated = files.read_json(ADAPTER_CONFIG)
        if any(map(files.has, WEIGHT_ENTRIES)):
            raise InputError(
                f"{setting}: {files.name} holds both a whole model and an adapter, which may or may not be merged "
                "into it. Put the one that you mean in a folder of its own."
            )
        if feature := _unsupported(stated):
            raise InputError(
                f"{setting}: the adapter {files.name} has {feature}, and only plain LoRA and rsLoRA can be loaded. "
                "Merge it with peft's merge_and_unload(), and give the merged model."
            )
        if not any(map(files.has, ADAPTER_WEIGHTS)):
            raise InputError(f"{setting}: the adapter {files.name} has no {ADAPTER_WEIGHTS[0]}.")
        with as_input_error(f"{setting}: {ADAPTER_CONFIG} of {files.name} lacks a valid r or lora_alpha"):
            rank, alpha = int(stated["r"]), float(stated["lora_alpha"])
            if rank <= 0 or not 0 < alpha < math.inf:
                raise ValueError("both must be positive")
        base = str(stated.get("base_model_name_or_path") or "")
        if base and stated.get("revision") and not Path(base).exists():
            base += f"@{stated['revision']}"
        return cls(files=files, base=base, rank=rank, alpha=alpha, use_rslora=bool(stated.get("use_rslora")))

    @property
    def settings(self) -> dict[str, Any]:
        """The equivalent `LoraConfig` fields. rsLoRA's scale of alpha / sqrt(rank) is expressed as a larger alpha."""
        return {"lora_rank": self.rank, "lora_alpha": self.alpha * (math.sqrt(self.rank) if self.use_rslora else 1)}

    @property
    def scale(self) -> float:
        return float(self.settings["lora_alpha"] / self.rank)

    def conflict(self, lora: LoraConfig) -> str | None:
        """The first of `lora`'s settings that differs from the adapter's, or None."""
        given = {"lora_rank": lora.lora_rank, "lora_alpha": lora.lora_alpha}
        return next((key for key, own in self.settings.items() if not math.isclose(given[key] or own, own)), None)

    def weight_file(self) -> Path:
        return self.files.fetch_weights([next(filter(self.files.has, ADAPTER_WEIGHTS))])[0]


def locate_model(name: str, base: str | None, setting: str) -> tuple[ModelFiles, PeftAdapter | None]:
    """The whole model, and the adapter on it if `name` is one. `base` replaces the model that an adapter names."""
    files = ModelFiles.locate(name, setting)
    if (adapter := PeftAdapter.read(files, setting)) is None:
        if base:
            raise InputError(f"adapter_base: {files.name} is a whole model, not an adapter. Leave it unset.")
        return files, None
    try:
        if not (base or adapter.base):
            raise InputError(f"{setting}: the adapter {files.name} names no base model.")
        blamed = "adapter_base" if base else f"{setting}: the base of the adapter {files.name}"
        whole = ModelFiles.locate(base or adapter.base, blamed)
    except InputError as error:
        if base or setting != "hf_checkpoint":
            raise
        raise InputError(f"{str(error).rstrip('.')}. Name the model with --adapter-base.") from error
    if whole.find([ADAPTER_CONFIG]):
        raise InputError(f"{setting}: the base of the adapter {files.name}, {whole.name}, is an adapter too.")
    return whole, adapter


def adapter_settings(name: str) -> dict[str, Any]:
    """The LoRA settings that `name` implies as --hf-checkpoint. Empty for a whole model."""
    adapter = PeftAdapter.read(ModelFiles.locate(name, "hf_checkpoint"), "hf_checkpoint")
    return adapter.settings if adapter else {}


def _unsupported(stated: dict[str, Any]) -> str | None:
    allowed = {"peft_type": ("LORA",), "task_type": (None, "CAUSAL_LM"), "bias": (None, "none")}
    keys = [key for key, values in allowed.items() if stated.get(key) not in values]
    keys += [key for key in _UNSUPPORTED.split() if stated.get(key)]
    if str(stated.get("init_lora_weights")).lower().startswith(_BASE_CHANGING_INITS):
        keys.append("init_lora_weights")
    return f"{keys[0]}={stated.get(keys[0])!r}" if keys else None
