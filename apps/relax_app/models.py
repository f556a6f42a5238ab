"""Which model each role holds, and whether they fit together."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from relax_app.config import TrainConfig
from relax_app.export_origin import is_export_of
from relax_backends import LoraConfig, ModelConfig, inspect_model
from relax_backends.model.adapters import check_lora
from relax_backends.model.files import ModelFiles
from relax_backends.model.fingerprint import difference
from relax_backends.model.peft_adapter import locate_model
from relax_backends.model.spec import ModelSpec
from relax_core import InputError
from relax_core.roles.genrm import check_judge
from relax_core.sample import MediaKind
from relax_rollout.data.rendering import ChatRenderer
from runkit import read_config
from runkit.layers import with_chosen
from runkit.ownership import CONFIG

_SETTINGS = {
    "reference": "ref_load",
    "teacher": "opd_teacher_load",
    "critic": "critic_load",
    "genrm": "genrm_model_path",
}
MODEL_SETTINGS = ("hf_checkpoint", "adapter_base", *_SETTINGS.values())
"""Those that name a model."""


def pinned(config: TrainConfig) -> TrainConfig:
    """With each hub model named by its commit, for every process and for a resume. A loaded run keeps its own."""
    file = config.load / CONFIG if config.load else None
    earlier = read_config(file).values if file and file.is_file() else {}

    def pin(setting: str, name: str) -> str:
        if str(earlier.get(setting)).startswith(f"{name}@") and not Path(name).exists():
            return str(earlier[setting])
        files = ModelFiles.locate(name, setting)
        return files.pinned_name if files.commit else name

    used = ("hf_checkpoint", "adapter_base") if config.export_only else MODEL_SETTINGS
    names = {setting: pin(setting, name) for setting in used if (name := getattr(config, setting))}
    base, adapter = locate_model(names["hf_checkpoint"], names.get("adapter_base"), "hf_checkpoint")
    if adapter and "adapter_base" not in names:
        names["adapter_base"] = base.pinned_name if "@" in adapter.base else pin("adapter_base", base.name)
    return with_chosen(config.model_copy(update=names), config.model_fields_set)


def model_for(role: str, config: TrainConfig, device: str | None = None) -> ModelSpec:
    """A role that names no model of its own has the policy's."""
    changes: dict[str, object] = {"device": device or config.device}
    setting = "hf_checkpoint"
    if role in _SETTINGS and (name := getattr(config, _SETTINGS[role])):
        setting = _SETTINGS[role]
        changes |= {"hf_checkpoint": name, "adapter_base": None, "chat_template": None}
    # Those that follow the trainer's weights get adapters or merged matrices, whichever the engines take.
    follows = role in ("rollout", "actor_fwd") and config.rollout_backend == "embedded"
    lora = LoraConfig.part_of(config) if follows or role in ("actor", "critic") else None
    return inspect_model(ModelConfig.part_of(config).model_copy(update=changes), lora=lora, setting=setting)


@dataclass(frozen=True, kw_only=True)
class Models:
    """None stands for a role that the run lacks, or that loads no model."""

    policy: ModelSpec
    reference: ModelSpec | None = None
    teacher: ModelSpec | None = None
    critic: ModelSpec | None = None
    judge: ModelSpec | None = None

    @classmethod
    def of(cls, config: TrainConfig, roles: list[str], device: str | None) -> Self:
        policy = model_for("actor", config, device)
        if policy.adapter and not policy.lora and not {"lora_rank"} & config.model_fields_set:
            raise InputError(
                f"hf_checkpoint: {policy.adapter.files.name} is an adapter. To train it on, set --lora-rank "
                f"{policy.adapter.rank}. To merge it and train all weights, set --lora-rank 0."
            )
        for kind, key in config.multimodal_keys.items():
            if key and (refusal := policy.media_refusal(kind)):
                raise InputError(f"multimodal_keys: {refusal}.")
        loading = set(roles) - {
            "reference" if config.refers_to_base_weights else None,
            "teacher" if config.opd_teacher_url else None,
        }
        found = {role: model_for(role, config, device) for role in _SETTINGS if role in loading}
        judge = found.pop("genrm", None)
        if judge:
            render = ChatRenderer(judge.tokenizer, date=config.chat_template_date)
            check_judge(judge.tokenizer, config.judge_roles, render)
        for role, spec in found.items():
            _check_reads_samples(spec, policy, _SETTINGS[role])
        for spec in filter(None, (policy, judge, *found.values())):
            check_lora(spec)
        reference, teacher, critic = map(found.get, ("reference", "teacher", "critic"))
        return cls(policy=policy, reference=reference, teacher=teacher, critic=critic, judge=judge)

    @property
    def identity(self) -> dict[str, str]:
        """What a checkpoint stores of the models, for `require_same`."""
        return {key: spec.fingerprint for key, (_, spec) in self._identified().items()}

    def require_same(self, stored: Mapping[str, str | None], run: Path) -> None:
        """Refuse a model that is not the one with which `run` saved the identity `stored`."""
        for key, (setting, spec) in self._identified().items():
            if (fingerprint := stored.get(key)) is None:
                continue
            cause = difference(fingerprint, spec.fingerprint, spec.files)
            # The first release's fingerprints cannot tell a model from itself with some layers trained.
            if key == "model" and ":" not in fingerprint and is_export_of(spec.files.folder, run):
                cause = "it is an export of that run"
            if cause is None:
                continue
            if key in ("model", "critic"):
                raise InputError(
                    f"{run} was trained with another model than {spec.description} ({setting}), as {cause}, so its "
                    "checkpoints do not fit. For a new run from its weights, first export them: "
                    f"--load {run} --export-only --save-hf OUT"
                )
            raise InputError(
                f"{setting}: {spec.description} has changed since {run} was trained with it, as {cause}. "
                "Restore it, or to go on with the new one, give that a folder of another name."
            )

    def _identified(self) -> dict[str, tuple[str, ModelSpec]]:
        """Checkpoints fit one policy and one critic. Other models may be replaced, but not change under one name."""
        found = {"model": ("hf_checkpoint", self.policy)}
        if self.critic:
            found["critic"] = ("critic_load", self.critic)
        for role, spec in (("reference", self.reference), ("teacher", self.teacher), ("genrm", self.judge)):
            if spec:
                found[f"{role}:{spec.sources[0].pinned_name}"] = (_SETTINGS[role], spec)
        return found

    def require_media(self, kinds: Collection[MediaKind]) -> None:
        """For the kinds of media in the training data, which the other models get as the policy processed them."""
        for refusal in filter(None, map(self.policy.media_refusal, sorted(kinds))):
            raise InputError(f"prompt_data: {refusal}.")
        for role in ("reference", "teacher", "critic") if kinds else ():
            if (spec := getattr(self, role)) and type(spec.processor) is not type(self.policy.processor):
                raise InputError(
                    f"{_SETTINGS[role]}: {spec.name} does not read media as {self.policy.name} does. Use its family."
                )

    def require_context(self, tokens: int) -> None:
        for role in ("reference", "teacher", "critic"):
            if (spec := getattr(self, role)) and spec.context_length < tokens:
                raise InputError(
                    f"{_SETTINGS[role]}: {spec.name} reads {spec.context_length} tokens at most, and a sample may "
                    f"have {tokens}. Lower --rollout-max-response-len or --rollout-max-prompt-len."
                )


def _check_reads_samples(spec: ModelSpec, policy: ModelSpec, setting: str) -> None:
    """It is given the policy's token ids as they are."""
    if spec.sources == policy.sources:
        return
    if spec.vocabulary_hash != policy.vocabulary_hash:
        raise InputError(f"{setting}: {spec.name} has another vocabulary than {policy.name}. They need one tokenizer.")
    if (rows := spec.text_config.vocab_size) < policy.text_config.vocab_size:
        raise InputError(f"{setting}: {spec.name} has only {rows} token ids, and {policy.name} can sample others.")
