"""Everything that is checked and worked out before any weights load."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from relax_app.cluster_plan import describe_cluster
from relax_app.config import TrainConfig
from relax_app.endpoints import service_token
from relax_backends import EngineConfig, ModelConfig, TrainerConfig, inspect_model
from relax_backends.hardware import GIB
from relax_backends.memory import MemoryEstimate, Workload, check_memory
from relax_backends.model.spec import ModelSpec
from relax_core import InputError
from relax_core.cluster.session import require_ray
from relax_core.collaborators import GroupFilter
from relax_core.layout import Layout
from relax_core.plugins import import_function
from relax_core.roles.plan import needed_roles
from relax_rollout import Data, DataConfig, FilterConfig, RewardConfig, Rewards, build_filter, load_data

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: TrainConfig
    model: ModelSpec
    reference: ModelSpec | None
    data: Data
    rewards: Rewards
    group_filter: GroupFilter | None
    roles: list[str]
    steps: int
    work: Workload
    memory: MemoryEstimate | None
    """None on Ray, where each process checks its own device before it loads weights."""
    layout: Layout | None
    """None for a run in one process."""
    reward_function: Callable[..., Any] | None

    @property
    def identity(self) -> dict[str, str | None]:
        """What a resumed run must share with the run that it continues."""
        return {"model": self.model.fingerprint, "data": self.data.train.fingerprint if self.data.train else None}

    @property
    def rank_work(self) -> Workload:
        """That of a trainer's rank, which holds the reference model unless that has a process of its own."""
        return replace(self.work, reference=None) if self.config.fully_async else self.work

    def describe(self) -> dict[str, str]:
        config, model, data = self.config, self.model, self.data
        lines = {
            "Model": f"{model.name}, {model.parameter_count / 1e6:,.1f}M parameters",
            "Compute": self._place() + self._path(),
            **(describe_cluster(config, self.layout, model, self.rank_work) if self.layout else {}),
            **({"Memory": f"about {self.memory.peak / GIB:.1f} GiB at most"} if self.memory else {}),
            "Evaluation": ", ".join(f"{name} ({len(rows)} prompts)" for name, rows in data.evals.items()) or "none",
        }
        if config.trains and data.train:
            sources = ", ".join(source.path for source in config.sources())
            lines["Data"] = f"{len(data.train):,} prompts of up to {data.train.longest} tokens, from {sources}"
            lines["Training"] = (
                f"{config.advantage_estimator}, {self.steps} steps of {config.rollout_batch_size} prompts x "
                f"{config.n_samples_per_prompt} samples of up to {config.rollout_max_response_len} new tokens, "
                f"{config.updates_per_step} update(s) a step"
            )
            lines["Roles"] = ", ".join(self.roles)
        if too_long := [f"{count} in {name}" for name, count in data.too_long.items() if count]:
            lines["Prompts too long"] = ", ".join(too_long) + ", left out"
        return lines

    def _path(self) -> str:
        if (self.config.train_backend, self.config.rollout_backend) == ("megatron", "sglang"):
            return ""
        reason = self.model.plain_path_reason
        return f", plain path (one sequence at a time), as {reason}" if reason else ", fast path (shared prefixes)"

    def _place(self) -> str:
        config = self.config
        if not self.layout:
            return f"{str(self.model.dtype).removeprefix('torch.')} on {self.model.device.type}"
        schedule = "colocated" if config.takes_turns else "hybrid" if config.hybrid else "fully async"
        return f"{schedule} on Ray at staleness {config.max_staleness}, {self.layout.describe()}"


def make_plan(config: TrainConfig, reward: Callable[..., Any] | None = None) -> Plan:
    rewards = Rewards(RewardConfig.part_of(config), args=config, function=reward)
    group_filter = build_filter(FilterConfig.part_of(config), args=config)
    roles = needed_roles(config, config) if config.trains else ["rollout"]
    layout = _lay_out(config, roles) if config.resource and config.trains else None
    # The driver of a run on Ray may have no GPU of its own.
    here = ModelConfig.part_of(config).model_copy(update={"device": "cpu"} if layout else {})
    model = inspect_model(here)
    reference = _inspect_reference(here, model) if "reference" in roles else None
    data_config = DataConfig.part_of(config if config.trains else config.model_copy(update={"prompt_data": None}))
    data = load_data(data_config, model.tokenizer, seed=config.seed, max_prompt_tokens=model.context_length - 1)
    rewards.check(data.prompts())

    longest = max(len(prompt.tokens) for prompts in data.evals.values() for prompt in prompts) if data.evals else 0
    longest_eval = longest and longest + (config.eval_max_response_len or config.rollout_max_response_len)
    longest_trained = data.train.longest + config.rollout_max_response_len if data.train else 0
    work = Workload(
        longest_trained=min(longest_trained, model.context_length),
        longest_generated=min(max(longest_trained, longest_eval), model.context_length),
        samples_per_step=config.samples_per_step,
        reference=reference,
        ranks=layout.roles["actor"].count if layout else 1,
    )
    trainer, engine = TrainerConfig.part_of(config), EngineConfig.part_of(config)
    if config.trains and config.n_samples_per_prompt == 1:
        logger.warning("A group of one has advantage 0 in the built-in algorithms. Raise --n-samples-per-prompt.")
    prompts = (config.num_epoch or 1) * len(data.train or ())
    return Plan(
        config=config,
        model=model,
        reference=reference,
        data=data,
        rewards=rewards,
        group_filter=group_filter,
        roles=roles,
        steps=config.num_rollout or math.ceil(prompts / config.rollout_batch_size),
        work=work,
        memory=None
        if layout or (config.rollout_backend == "sglang" and not config.trains)
        else check_memory(model, trainer, engine, work),
        layout=layout,
        reward_function=reward,
    )


def _lay_out(config: TrainConfig, roles: list[str]) -> Layout:
    require_ray()
    service_token(config)
    if config.on_unhealthy:
        import_function(config.on_unhealthy)
    return Layout.of(config, roles, config.gpus_per_engine)


def _inspect_reference(config: ModelConfig, model: ModelSpec) -> ModelSpec:
    if not config.ref_load:
        return model
    reference = inspect_model(config, reference=True)
    if reference.vocabulary_hash != model.vocabulary_hash:
        raise InputError(f"ref_load: {reference.name} has another vocabulary than {model.name}.")
    return reference
