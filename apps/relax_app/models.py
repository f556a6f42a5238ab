"""Which model each role holds, and whether they fit together."""

from dataclasses import dataclass
from typing import Self

from relax_app.config import TrainConfig
from relax_backends import LoraConfig, ModelConfig, inspect_model
from relax_backends.model.adapters import check_lora
from relax_backends.model.spec import ModelSpec
from relax_core import InputError
from relax_core.roles.genrm import check_judge
from relax_rollout.data.tasks import media_keys

_SETTINGS = {
    "reference": "ref_load",
    "teacher": "opd_teacher_load",
    "critic": "critic_load",
    "genrm": "genrm_model_path",
}


def model_for(role: str, config: TrainConfig, device: str | None = None) -> ModelSpec:
    """A role that names no model of its own has the policy's."""
    changes: dict[str, object] = {"device": device or config.device}
    setting = "hf_checkpoint"
    if role in _SETTINGS and (name := getattr(config, _SETTINGS[role])):
        setting = _SETTINGS[role]
        changes |= {"hf_checkpoint": name, "chat_template": None}
    # Those that follow the trainer's weights get adapters or merged matrices, whichever the engines take.
    follows = role in ("rollout", "actor_fwd") and config.rollout_backend == "embedded"
    lora = LoraConfig.part_of(config) if follows or role in ("actor", "critic") else None
    return inspect_model(ModelConfig.part_of(config).model_copy(update=changes), lora=lora, setting=setting)


@dataclass(frozen=True, kw_only=True)
class Models:
    """None stands for a role that the run lacks, or that loads no model."""

    policy: ModelSpec
    reference: ModelSpec | None
    teacher: ModelSpec | None
    critic: ModelSpec | None
    judge: ModelSpec | None

    @classmethod
    def of(cls, config: TrainConfig, roles: list[str], device: str | None) -> Self:
        policy = model_for("actor", config, device)
        for kind in config.multimodal_keys:
            if refusal := policy.media_refusal(kind):
                raise InputError(f"multimodal_keys: {refusal}.")
        loading = set(roles) - {
            "reference" if config.refers_to_base_weights else None,
            "teacher" if config.opd_teacher_url else None,
        }
        found = {role: model_for(role, config, device) for role in _SETTINGS if role in loading}
        judge = found.pop("genrm", None)
        if judge:
            check_judge(judge.tokenizer, config.judge_roles)
        has_media = bool(config.multimodal_keys) or any(media_keys(source.path) for source in config.sources())
        for role, spec in found.items():
            _check_reads_samples(spec, policy, _SETTINGS[role], has_media=has_media)
        for spec in (policy, *found.values()):
            if spec.lora:
                check_lora(spec)
        reference, teacher, critic = map(found.get, ("reference", "teacher", "critic"))
        return cls(policy=policy, reference=reference, teacher=teacher, critic=critic, judge=judge)

    def require_context(self, tokens: int) -> None:
        for role in ("reference", "teacher", "critic"):
            if (spec := getattr(self, role)) and spec.context_length < tokens:
                raise InputError(
                    f"{_SETTINGS[role]}: {spec.name} reads {spec.context_length} tokens at most, and a sample may "
                    f"have {tokens}. Lower --rollout-max-response-len or --rollout-max-prompt-len."
                )


def _check_reads_samples(spec: ModelSpec, policy: ModelSpec, setting: str, *, has_media: bool) -> None:
    """It is given the policy's token ids and processed media as they are."""
    if spec.name == policy.name:
        return
    if spec.vocabulary_hash != policy.vocabulary_hash:
        raise InputError(f"{setting}: {spec.name} has another vocabulary than {policy.name}. They need one tokenizer.")
    if (rows := spec.text_config.vocab_size) < policy.text_config.vocab_size:
        raise InputError(f"{setting}: {spec.name} has only {rows} token ids, and {policy.name} can sample others.")
    if has_media and type(spec.processor) is not type(policy.processor):
        raise InputError(f"{setting}: {spec.name} does not read media as {policy.name} does. Use its family.")
