"""The settings that the training loop reads, as one config."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import model_validator

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.interface import Algorithm
from relax_core.algorithms.registry import BUILT_IN, get_algorithm
from relax_core.cluster_config import ClusterConfig
from relax_core.config import EvalConfig, RolloutConfig
from relax_core.curriculum.config import PromptSamplerConfig
from relax_core.errors import suggest
from relax_core.layout import Layout
from relax_core.offline.config import OfflineConfig, offline_defaults
from relax_core.plugins import import_module
from relax_core.roles.role import Role, StageRole
from relax_core.roles.table import ACTOR, ROLES, ROLLOUT, needed_roles
from relax_core.seams.bus import SampleField

_ENGINES_FOR_A_PROCESS = 16


class JobConfig(RolloutConfig, PromptSamplerConfig, OfflineConfig, AlgorithmConfig, EvalConfig, ClusterConfig):
    """`relax_backends.BackendConfig` and `relax_rollout.TaskConfig` extend it. A job's config inherits from both."""

    fills_implied_defaults: ClassVar[bool] = True
    """An application that layers its settings applies `implied_defaults` itself."""

    @classmethod
    def implied_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that follow from other settings."""
        algorithm = get_algorithm(given.get("advantage_estimator", "grpo"), given.get("plugins", ()))
        # Without a correction, stale samples would bias the gradient.
        is_corrected = given.get("use_rollout_logprobs") or algorithm.ratio_to_engine
        implied = {"use_tis": True} if given.get("max_staleness") and not is_corrected else {}
        is_offline = given.get("loss_type", "policy_loss") != "policy_loss"
        implied = offline_defaults(given) if is_offline else implied | dict(algorithm.defaults)
        if given.get("loss_aggregation") and not is_offline:
            implied.pop("calculate_per_token_loss", None)
        return implied

    def with_model_defaults(self, model: Any) -> Self:
        """This config with the defaults that follow from the policy's spec."""
        return self

    @property
    def trains(self) -> bool:
        """An application overrides it for a job that only evaluates."""
        return True

    @property
    def chosen_for_this_run(self) -> set[str]:
        """The settings that must take effect."""
        return self.model_fields_set

    @property
    def mixes_sources(self) -> bool:
        return False

    @property
    def algorithm(self) -> Algorithm:
        return get_algorithm(self.advantage_estimator, self.plugins)

    @property
    def has_built_in_algorithm(self) -> bool:
        """False for a user's own, whatever its name."""
        return self.algorithm is BUILT_IN.get(self.advantage_estimator)

    @property
    def ratio_to_engine(self) -> bool:
        """Whether the engine's log-probs are the old policy's."""
        return self.use_rollout_logprobs or self.algorithm.ratio_to_engine

    @property
    def moves_reference(self) -> bool:
        return bool(self.ref_update_interval) and not self.is_offline and "reference" in self.role_names

    @property
    def reward_weights(self) -> Mapping[str, float]:
        """The weight of each of the configured parts in `Sample.rewards`."""
        return {}

    @property
    def loss_fields(self) -> list[SampleField]:
        """The fields of a sample that the loss reads."""
        if self.is_offline:
            return ["ref_log_probs"] if self.loss_type == "dpo" else []
        wanted: dict[SampleField, bool] = {
            "ref_log_probs": self.has_kl_term,
            "teacher_log_probs": self.distills,
            "teacher_top_log_probs": self.opd_log_prob_top_k > 0,
            "log_probs": self.updates_per_step > 1 and not self.ratio_to_engine,
            "routed_experts": self.records_routing,
        }
        return sorted({"advantages", *self.algorithm.needs, *filter(wanted.get, wanted)})

    @property
    def actor_fields(self) -> list[SampleField]:
        """Those that the Actor reads. A user's loss gets them all."""
        return self.loss_fields if self.has_built_in_algorithm else self.written_fields

    @property
    def written_fields(self) -> list[SampleField]:
        """The fields that the stages add for the loss, directly or through the advantages."""
        if self.is_offline:
            return self.loss_fields
        returns: list[SampleField] = ["returns"] if "values" in self.algorithm.needs else []
        return sorted({*self.loss_fields, *self.advantage_fields, *returns})

    @property
    def compares_groups(self) -> bool:
        """Whether a group's advantages depend on the step's other groups."""
        return self.normalize_advantages or self.batch_std_normalization

    @property
    def trainer_streams(self) -> bool:
        """Whether the trainer is a `StreamingTrainer`, and the run uses it as one."""
        return False

    @property
    def rollout_processes(self) -> int:
        if self.is_offline or not (layout := self.layout):
            return 1
        return self.rollout_replicas or -(-layout.roles[ROLLOUT.name].count // _ENGINES_FOR_A_PROCESS)

    @property
    def records_routing(self) -> bool:
        """Whether the old policy's pass chooses the experts. With one update a step, that pass is the update."""
        return self.use_routing_replay and not self.use_rollout_routing_replay and self.updates_per_step > 1

    @property
    def advantage_fields(self) -> list[SampleField]:
        """The fields of a sample that its advantages are computed from."""
        wanted: dict[SampleField, bool] = {
            "ref_log_probs": self.kl_coef > 0,
            "teacher_log_probs": self.distills,
            "values": "values" in self.algorithm.needs,
        }
        return list(filter(wanted.get, wanted))

    @property
    def roles(self) -> list[Role[Any]]:
        return needed_roles(self)

    @property
    def role_names(self) -> list[str]:
        return [role.name for role in self.roles]

    @property
    def engine_gpus(self) -> int:
        """How many GPUs one engine takes."""
        return 1

    @property
    def engine_urls(self) -> tuple[str, ...]:
        """Servers that are already running, one for each engine."""
        return ()

    @property
    def takes_outside_engines(self) -> bool:
        """Whether running servers can join a run by their URLs."""
        return False

    @property
    def layout(self) -> Layout | None:
        """None for a run in one process."""
        return Layout.of(self, self.roles, self.engine_gpus) if self.resource and self.trains else None

    @model_validator(mode="before")
    @classmethod
    def _fill_implied_defaults(cls, given: Any) -> Any:
        return cls.implied_defaults(given) | given if cls.fills_implied_defaults else given

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if self.is_offline and self.trains and self.n_samples_per_prompt != 1:
            raise ValueError(f"n_samples_per_prompt: {self.loss_type} samples nothing. Leave it out.")
        if self.max_staleness and self.takes_turns and not self.partial_rollout:
            raise ValueError("max_staleness needs --fully-async, --hybrid or --partial-rollout.")
        if self.resource is None:
            return self
        if not ROLES.keys() >= {*self.resource, *self.node_resources}:
            for plugin in self.plugins:
                import_module(plugin)
        for key in ("resource", "node_resources"):
            for name in getattr(self, key):
                if name in ("engine", "engines"):
                    raise ValueError(f"{key}: the engines are given as rollout.")
                if name not in ROLES:
                    raise ValueError(f"{key}: there is no role '{name}'. {suggest(name, ROLES)}")
                if isinstance(ROLES[name], StageRole) and not self.fully_async:
                    raise ValueError(f"{key}: {name} runs in the actor's processes, unless you set --fully-async.")
                if name == "reference" and self.ref_update_interval:
                    raise ValueError(f"{key}: a reference that moves runs in the actor's processes. Leave it out.")
        for name in (ACTOR.name, ROLLOUT.name):
            if name not in self.resource and (name == ACTOR.name or not self.is_offline):
                raise ValueError(f"resource: {name} is missing. Give it [replicas, GPUs], such as [1, 0].")
        for name, (replicas, gpus) in self.resource.items():
            if name in (ACTOR.name, ROLLOUT.name) or replicas * max(gpus, 1) == 1:
                continue
            if not (isinstance(role := ROLES[name], StageRole) and role.splits):
                raise ValueError(f"resource: {name} runs in one process, so give it [1, 0] or [1, 1].")
            if name == "advantages" and self.compares_groups:
                raise ValueError("resource: these advantages compare all of a step's groups, so give them [1, 0].")
        if self.rollout_replicas and self.is_offline:
            raise ValueError(f"rollout_replicas: {self.loss_type} samples nothing. Leave it out.")
        return self
