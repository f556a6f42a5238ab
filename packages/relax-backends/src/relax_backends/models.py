"""Which model each role holds, and whether they fit together."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from relax_backends.backend_config import BackendConfig
from relax_backends.config import LoraConfig, ModelConfig
from relax_backends.model.adapters import check_lora
from relax_backends.model.files import ModelFiles
from relax_backends.model.fingerprint import difference
from relax_backends.model.peft_adapter import locate_model
from relax_backends.model.spec import ModelSpec, inspect_model
from relax_core import ROLES, InputError, MediaKind, StageRole


def model_settings() -> list[str]:
    """The settings that name a model."""
    return ["hf_checkpoint", "adapter_base", *filter(None, (role.model_setting for role in ROLES.values()))]


def pinned_names(names: Mapping[str, str], earlier: Mapping[str, Any]) -> dict[str, str]:
    """These settings, with each hub model named by its commit. A commit in a resumed run's `earlier` settings wins."""

    def pin(setting: str, name: str) -> str:
        if str(earlier.get(setting)).startswith(f"{name}@") and not Path(name).exists():
            return str(earlier[setting])
        files = ModelFiles.locate(name, setting)
        return files.pinned_name if files.commit else name

    names = {setting: pin(setting, name) for setting, name in names.items()}
    base, adapter = locate_model(names["hf_checkpoint"], names.get("adapter_base"), "hf_checkpoint")
    if adapter and "adapter_base" not in names:
        names["adapter_base"] = base.pinned_name if "@" in adapter.base else pin("adapter_base", base.name)
    return names


def model_for(role: str, config: BackendConfig, device: str | None = None) -> ModelSpec:
    """A role that names no model of its own has the policy's."""
    changes: dict[str, object] = {"device": device or config.device}
    setting = "hf_checkpoint"
    if (own := ROLES[role].model_setting) and (name := getattr(config, own)):
        setting = own
        changes |= {"hf_checkpoint": name, "adapter_base": None, "chat_template": None}
    # Those that follow the trainer's weights get adapters or merged matrices, whichever the engines take.
    follows = role in ("rollout", "actor_fwd") and not config.engine.runs_servers
    lora = LoraConfig.part_of(config) if follows or role in ("actor", "critic") else None
    return inspect_model(ModelConfig.part_of(config).model_copy(update=changes), lora=lora, setting=setting)


@dataclass(frozen=True, kw_only=True)
class Models:
    """Each role's model without its weights. `others` has those of the roles that load one besides the policy."""

    policy: ModelSpec
    others: Mapping[str, ModelSpec] = field(default_factory=dict)

    @classmethod
    def of(cls, config: BackendConfig) -> Self:
        config.check_listeners()
        device = "cpu" if config.layout else None  # The driver of a run on Ray may have no GPU of its own.
        policy = model_for("actor", config, device)
        if policy.adapter and not policy.lora and not {"lora_rank"} & config.model_fields_set:
            raise InputError(
                f"hf_checkpoint: {policy.adapter.files.name} is an adapter. To train it on, set --lora-rank "
                f"{policy.adapter.rank}. To merge it and train all weights, set --lora-rank 0."
            )
        if config.routing_replay_setting and not policy.routing:
            raise InputError(
                f"{config.routing_replay_setting}: {policy.name} cannot replay routing, as {policy.no_routing_reason}."
            )
        loading = [role.name for role in config.roles if role.model_setting]
        no_model = {"reference": config.refers_to_base_weights, "teacher": config.opd_teacher_url}
        models = cls(policy=policy, others={r: model_for(r, config, device) for r in loading if not no_model.get(r)})
        for setting, spec in models._reading_samples():
            _check_reads_samples(spec, policy, setting)
        for spec in (policy, *models.others.values()):
            check_lora(spec)
        return models

    def spec(self, role: str) -> ModelSpec:
        return self.others.get(role, self.policy)

    @property
    def identity(self) -> dict[str, str]:
        """What a checkpoint stores of the models, for `require_same`."""
        return {key: spec.fingerprint for key, (_, spec) in self._identified().items()}

    def require_same(self, stored: Mapping[str, str | None], run: Path, *, is_its_export: bool = False) -> None:
        """Refuse a model that is not the one with which `run` saved the identity `stored`."""
        for key, (setting, spec) in self._identified().items():
            if (fingerprint := stored.get(key)) is None:
                continue
            cause = difference(fingerprint, spec.fingerprint, spec.files)
            # The first release's fingerprints cannot tell a model from itself with some layers trained.
            if key == "model" and ":" not in fingerprint and is_its_export:
                cause = "it is an export of that run"
            if cause is None:
                continue
            if key in ("model", "critic"):
                raise InputError(
                    f"{run} was trained with another model than {spec.description} ({setting}), as {cause}, so its "
                    f"checkpoints do not fit. For a new run from its weights, use --fine-tune {run} with no {setting}."
                )
            raise InputError(
                f"{setting}: {spec.description} has changed since {run} was trained with it, as {cause}. "
                "Restore it, or to go on with the new one, give that a folder of another name."
            )

    def _identified(self) -> dict[str, tuple[str, ModelSpec]]:
        """Checkpoints fit one policy and one critic. Other models may be replaced, but not change under one name."""
        found = {"model": ("hf_checkpoint", self.policy)}
        for role, spec in self.others.items():
            key = role if role == "critic" else f"{role}:{spec.sources[0].pinned_name}"
            found[key] = (str(ROLES[role].model_setting), spec)
        return found

    def require_media(self, kinds: Collection[MediaKind]) -> None:
        """For the kinds of media in the training data, which the other models get as the policy processed them."""
        for refusal in filter(None, map(self.policy.media_refusal, sorted(kinds))):
            raise InputError(f"prompt_data: {refusal}.")
        for setting, spec in self._reading_samples() if kinds else ():
            if type(spec.processor) is not type(self.policy.processor):
                raise InputError(
                    f"{setting}: {spec.name} does not read media as {self.policy.name} does. Use its family."
                )

    def require_context(self, tokens: int) -> None:
        for setting, spec in self._reading_samples():
            if spec.context_length < tokens:
                raise InputError(
                    f"{setting}: {spec.name} reads {spec.context_length} tokens at most, and a sample may "
                    f"have {tokens}. Lower --rollout-max-response-len or --rollout-max-prompt-len."
                )

    def _reading_samples(self) -> list[tuple[str, ModelSpec]]:
        """The stages' models, each with its setting. They are given the policy's token ids as they are."""
        stages = [ROLES[name] for name in self.others if isinstance(ROLES[name], StageRole)]
        return [(str(role.model_setting), self.others[role.name]) for role in stages]


def _check_reads_samples(spec: ModelSpec, policy: ModelSpec, setting: str) -> None:
    if spec.sources == policy.sources:
        return
    if spec.vocabulary_hash != policy.vocabulary_hash:
        raise InputError(f"{setting}: {spec.name} has another vocabulary than {policy.name}. They need one tokenizer.")
    if (rows := spec.text_config.vocab_size) < policy.text_config.vocab_size:
        raise InputError(f"{setting}: {spec.name} has only {rows} token ids, and {policy.name} can sample others.")
