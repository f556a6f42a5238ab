"""Everything that is checked and worked out before any weights load."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from relax_app.backends import unused_settings
from relax_app.cluster_plan import describe_cluster
from relax_app.config import TrainConfig
from relax_app.endpoints import check_bus, service_token
from relax_app.export import disk_needs
from relax_app.model_defaults import with_adapter_defaults, with_end_of_turn, with_template_defaults
from relax_app.models import Models
from relax_app.unused_settings import refuse_unused_with_model
from relax_backends import EngineConfig, TrainerConfig
from relax_backends.hardware import GIB
from relax_backends.memory import MemoryEstimate, Workload, check_memory
from relax_backends.model.spec import ModelSpec
from relax_backends.remote_teacher import check_teacher
from relax_core import InputError
from relax_core.algorithms.registry import BUILT_IN
from relax_core.cluster.session import require_ray
from relax_core.collaborators import Agent, GroupFilter
from relax_core.layout import Layout
from relax_core.plugins import import_function
from relax_core.roles.plan import needed_roles
from relax_rollout import (
    AgentConfig,
    Data,
    DataConfig,
    FilterConfig,
    RewardConfig,
    Rewards,
    agents,
    build_filter,
    load_data,
)
from runkit import check_disk, checkpoints_at_once
from runkit.secrets import scrubbed

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: TrainConfig
    models: Models
    data: Data
    agent: Agent | None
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
    def model(self) -> ModelSpec:
        return self.models.policy

    @property
    def identity(self) -> dict[str, str | None]:
        """What a resumed run must share with the run that it continues."""
        return {**self.models.identity, "data": self.data.train.fingerprint if self.data.train else None}

    @property
    def rank_work(self) -> Workload:
        """That of a trainer's rank, which holds the other models unless they have processes of their own."""
        return replace(self.work, reference=None, beside=(), critic=None) if self.config.fully_async else self.work

    @cached_property
    def disk(self) -> str:
        """What the checkpoints and the export need, in words. Refuses what will not fit."""
        config, (checkpoint, export) = self.config, disk_needs(self.config, self.models)
        # Any evaluated step may be the best so far, and is then saved.
        intervals = filter(None, [config.save_interval, config.eval_interval])
        saves = len({self.steps}.union(*(range(interval, self.steps, interval) for interval in intervals)))
        count = checkpoints_at_once(saves, config.keep_checkpoints, keeps_best=bool(config.eval_prompt_data))
        if config.dry_run and self.layout and not (config.save or config.load):
            # A cluster's job is often tried elsewhere first, and this one has no folder yet.
            return f"up to {checkpoint * count / 1e9:,.1f} GB for {count} checkpoint(s), where --save will point"
        exported = (config.save_hf, export) if config.save_hf else None
        return check_disk(config.destination, checkpoint, count, export=exported)

    def describe(self) -> dict[str, str]:
        config, model, data = self.config, self.model, self.data
        lines = {
            "Model": f"{model.description}, {model.parameter_count / 1e6:,.1f}M parameters",
            **self._other_models(),
            "Compute": self._place() + self._path(),
            **(describe_cluster(config, self.layout, model, self.rank_work) if self.layout else {}),
            **({"Memory": f"about {self.memory.peak / GIB:.1f} GiB at most"} if self.memory else {}),
            **({"Disk": self.disk} if config.trains else {}),
            "Evaluation": ", ".join(f"{name} ({len(rows)} prompts)" for name, rows in data.evals.items()) or "none",
        }
        if config.trains and data.train:
            sources = ", ".join(source.path for source in config.sources())
            lines["Data"] = f"{len(data.train):,} prompts of up to {data.train.longest} tokens, from {sources}"
            if data.empty and not data.train.longest:
                lines["Data"] = "none, as the agent makes its own tasks"
            lines["Training"] = (
                f"{config.advantage_estimator}, {self.steps} steps of {config.rollout_batch_size} prompts x "
                f"{config.n_samples_per_prompt} samples of up to {config.rollout_max_response_len} new tokens, "
                f"{config.updates_per_step} update(s) a step"
            )
            lines["Roles"] = ", ".join(self.roles)
        if too_long := [f"{count} in {name}" for name, count in data.too_long.items() if count]:
            lines["Prompts too long"] = ", ".join(too_long) + ", left out"
        return scrubbed(lines)

    def _other_models(self) -> dict[str, str]:
        config, models = self.config, self.models
        named = {
            "LoRA": config.lora_rank and f"rank {config.lora_rank}",
            "Critic": models.critic and models.critic.name,
            "Teacher": "teacher" in self.roles and (config.opd_teacher_url or config.opd_teacher_load),
            "Judge": models.judge and models.judge.name,
        }
        return {title: str(name) for title, name in named.items() if name}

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
    """The plan's own `config` also has the defaults that follow from the model."""
    config = with_adapter_defaults(config)
    config.check_listeners()
    roles = _roles(config)
    layout = _lay_out(config, roles) if config.resource and config.trains else None
    # The driver of a run on Ray may have no GPU of its own.
    models = Models.of(config, roles, "cpu" if layout else None)
    config = with_template_defaults(config, models.policy.tokenizer.chat_template)
    rewards = Rewards(
        RewardConfig.part_of(config),
        args=config,
        function=reward,
        required=not (config.trains and config.opd_only_reward),
        agent_may_reward=config.agent_may_reward,
    )
    group_filter = build_filter(FilterConfig.part_of(config), args=config)
    data, agent = _read_prompts(config, models.policy, in_one_process=layout is None)
    _check_stop_ids(config, models.policy)
    config = with_end_of_turn(config, data.end_of_turn, models.policy.stop_token_ids)
    models.require_media(data.trained_media)
    rewards.check(data.prompts(), complete=config.trains)
    refuse_unused_with_model(config, unused_settings(config, models.policy) | rewards.unused_settings())
    work = _workload(config, models, data, layout)
    models.require_context(work.longest_trained)
    if "teacher" in roles and config.opd_teacher_url:
        if data.trained_media:
            raise InputError("opd_teacher_url scores text only. For media, use --opd-teacher-load.")
        check_teacher(config.opd_teacher_url, models.policy, longest=work.longest_trained)
    trainer, engine = TrainerConfig.part_of(config), EngineConfig.part_of(config)
    prompts = (config.num_epoch or 1) * len(data.train or ())
    steps = config.num_rollout or math.ceil(prompts / config.rollout_batch_size)
    if config.trains:
        _check_algorithm(config, roles, steps)
    return Plan(
        config=config,
        models=models,
        data=data,
        agent=agent,
        rewards=rewards,
        group_filter=group_filter,
        roles=roles,
        steps=steps,
        work=work,
        memory=None
        if layout or (config.rollout_backend == "sglang" and not config.trains)
        else check_memory(models.policy, trainer, engine, work),
        layout=layout,
        reward_function=reward,
    )


def _roles(config: TrainConfig) -> list[str]:
    rollout, *learning = needed_roles(config, config) if config.trains else ["rollout"]
    return [rollout, *(["genrm"] if config.genrm_model_path else []), *learning]


def _check_algorithm(config: TrainConfig, roles: list[str], steps: int) -> None:
    if "critic" in roles:
        if config.num_critic_only_steps >= steps:
            logger.warning("All %d steps are within --num-critic-only-steps, so the policy will not change.", steps)
        return
    if config.n_samples_per_prompt == 1 and config.advantage_estimator in BUILT_IN and not config.distills:
        raise InputError(
            f"n_samples_per_prompt: in {config.advantage_estimator} a group of one has advantage 0, so the reward "
            "would teach nothing. Raise it, or use --advantage-estimator ppo."
        )


def _check_stop_ids(config: TrainConfig, model: ModelSpec) -> None:
    size = model.text_config.vocab_size
    if unknown := [token for token in config.rollout_stop_token_ids if not 0 <= token < size]:
        raise InputError(f"rollout_stop_token_ids: {model.name} has ids 0 to {size - 1}, and no {unknown[0]}.")


def _context(config: TrainConfig, model: ModelSpec) -> int:
    return min(config.rollout_max_context_len or model.context_length, model.context_length)


def _read_prompts(config: TrainConfig, model: ModelSpec, *, in_one_process: bool) -> tuple[Data, Agent | None]:
    agent_config = AgentConfig.part_of(config)
    toolbox = agents.load_tools(agent_config) if config.uses_agent else None
    data = load_data(
        DataConfig.part_of(config if config.trains else config.model_copy(update={"prompt_data": None})),
        model.tokenizer,
        seed=config.seed,
        max_prompt_tokens=_context(config, model) - 1,
        processor=model.processor,
        eos_token_ids=model.stop_token_ids,
        own_template=bool(config.chat_template),
        takes_turns=config.agent_takes_turns,
        chosen=config.chosen_for_this_run,
        tools=toolbox.schemas if toolbox else (),
    )
    if toolbox is None:
        return data, None
    agent = agents.build_agent(
        agent_config,
        toolbox=toolbox,
        data=data,
        tokenizer=model.tokenizer,
        stop_token_ids=model.stop_token_ids | set(config.rollout_stop_token_ids),
        context_length=model.context_length,
        args=config,
        lockstep=in_one_process and model.device.type == "cpu" and not config.max_staleness,
    )
    return data, agent


def _workload(config: TrainConfig, models: Models, data: Data, layout: Layout | None) -> Workload:
    context = _context(config, models.policy)

    def longest_sample(prompt: int, response: int) -> int:
        # Nothing but the context bounds what an agent observes.
        return context if config.uses_agent else min(prompt + response, context)

    trained = longest_sample(data.train.longest, config.rollout_max_response_len) if data.train else 0
    response = config.eval_max_response_len or config.rollout_max_response_len
    evaluated = max((longest_sample(table.longest, response) for table in data.evals.values()), default=0)
    return Workload(
        longest_trained=trained,
        longest_generated=max(trained, evaluated),
        samples_per_step=config.samples_per_step,
        reference=models.reference,
        beside=tuple(filter(None, [models.teacher, None if layout else models.judge])),
        critic=models.critic,
        ranks=layout.roles["actor"].count if layout else 1,
    )


def _lay_out(config: TrainConfig, roles: list[str]) -> Layout:
    require_ray()
    service_token(config)
    check_bus(config)
    if config.on_unhealthy:
        import_function(config.on_unhealthy)
    return Layout.of(config, roles, config.gpus_per_engine)
