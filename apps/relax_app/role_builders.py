"""Each role, built from the run's settings. One process and a cluster use the same."""

from dataclasses import replace
from functools import partial
from typing import cast

from relax_app.backends import confirmed
from relax_app.config import TrainConfig
from relax_app.plan import Plan
from relax_backends import EmbeddedEngine, EngineConfig, ModelSpec, Policy, TorchCritic, TorchTrainer, TrainerConfig
from relax_core import AlgorithmConfig, Engine, EvalConfig, RolloutConfig, Trainer
from relax_core.roles.actor import Actor
from relax_core.roles.advantages import Advantages
from relax_core.roles.critic import Critic
from relax_core.roles.genrm import GenRM
from relax_core.roles.log_probs import ActorFwd, Reference
from relax_core.roles.rollout import Rollout
from relax_core.seams.bus import SampleBus
from relax_core.seams.runtime import Runtime
from relax_core.seams.trainer import LogProbModel
from relax_core.seams.weights import WeightSync
from relax_rollout.data.rendering import ChatRenderer


def build_rollout(plan: Plan, engine: Engine, bus: SampleBus, runtime: Runtime) -> Rollout:
    if "genrm" in plan.roles:
        plan.rewards.use_judge(partial(runtime.call, "genrm", "judge"))
    return Rollout(
        RolloutConfig.part_of(plan.config),
        EvalConfig.part_of(plan.config),
        engine=engine,
        scorer=plan.rewards,
        bus=bus,
        prompts=plan.data.train,
        eval_sets=plan.data.evals,
        group_filter=plan.group_filter,
        agent=plan.agent,
    )


def build_genrm(config: TrainConfig, spec: ModelSpec) -> GenRM:
    render = ChatRenderer(spec.tokenizer, date=config.chat_template_date)
    end = render.end_of_turn
    sampling = replace(
        config.judge_sampling, stop_token_ids=tuple(end.token_ids), stop=(end.text,) if end.text else ()
    )
    return GenRM(EmbeddedEngine(Policy(spec), EngineConfig.part_of(config)), spec.tokenizer, sampling, render)


def build_critic(config: TrainConfig, spec: ModelSpec, steps: int, bus: SampleBus) -> tuple[Critic, TorchCritic]:
    rate = config.lr if config.critic_lr is None else config.critic_lr
    training = TrainerConfig.part_of(config).model_copy(update={"lr": rate, "min_lr": min(rate, config.min_lr)})
    trainer = TorchCritic(spec, training, steps * config.updates_per_step)
    return Critic(AlgorithmConfig.part_of(config), RolloutConfig.part_of(config), trainer=trainer, bus=bus), trainer


def policy_updates(config: TrainConfig, steps: int) -> int:
    """The length of the policy's learning-rate schedule."""
    return max(1, steps - config.num_critic_only_steps) * config.updates_per_step


def build_reference(config: TrainConfig, model: LogProbModel, bus: SampleBus) -> Reference:
    return Reference(model=model, bus=bus, temperature=config.rollout_temperature)


def build_advantages(config: TrainConfig, bus: SampleBus) -> Advantages:
    return Advantages(AlgorithmConfig.part_of(config), bus=bus, max_response_len=config.rollout_max_response_len)


def build_actor_fwd(config: TrainConfig, model: LogProbModel, bus: SampleBus) -> ActorFwd:
    return ActorFwd(AlgorithmConfig.part_of(config), model=model, bus=bus, temperature=config.rollout_temperature)


def build_actor(config: TrainConfig, spec: ModelSpec, trainer: Trainer, bus: SampleBus, sync: WeightSync) -> Actor:
    merges = spec.lora and config.rollout_backend == "sglang"
    return Actor(
        AlgorithmConfig.part_of(config),
        RolloutConfig.part_of(config),
        trainer=trainer,
        bus=bus,
        sync=confirmed(config, sync, trainer, spec),
        weights=cast(TorchTrainer, trainer).merged_weights if merges else None,
    )
