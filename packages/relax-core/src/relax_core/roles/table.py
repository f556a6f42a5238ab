"""The table of roles. Both runtimes, the layout and the Controller read it.

The factories import their roles, so that settings can be checked against the table without torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from relax_core.errors import InputError
from relax_core.roles.fields import advantage_fields, loss_fields
from relax_core.roles.role import Learner, LearnerRole, Role, RoleContext, Stage, StageRole

if TYPE_CHECKING:
    from relax_core.job_config import JobConfig
    from relax_core.roles.actor import Actor, SavedActor
    from relax_core.roles.rollout import Rollout


def _rollout(context: RoleContext) -> Rollout:
    from relax_core.roles.rollout import Rollout

    task = context.task()
    task.connect(context.runtime)
    return Rollout(
        context.config,
        context.config,
        engine=context.engine(),
        scorer=task.rewards,
        bus=context.bus,
        prompts=task.prompts,
        eval_sets=task.eval_sets,
        group_filter=task.group_filter,
        agent=task.agent,
    )


def _reference(context: RoleContext) -> Stage:
    from relax_core.roles.log_probs import Reference

    model = context.models.frozen("reference")
    return Reference(model=model, bus=context.bus, temperature=context.config.rollout_temperature)


def _teacher(context: RoleContext) -> Stage:
    from relax_core.roles.log_probs import Teacher

    return Teacher(model=context.models.frozen("teacher"), bus=context.bus)


def _critic(context: RoleContext) -> Learner:
    from relax_core.roles.critic import Critic

    return Critic(context.config, context.config, trainer=context.models.critic(), bus=context.bus)


def _advantages(context: RoleContext) -> Stage:
    from relax_core.roles.advantages import Advantages

    return Advantages(context.config, bus=context.bus, max_response_len=context.config.rollout_max_response_len)


def _actor_fwd(context: RoleContext) -> Stage:
    from relax_core.roles.log_probs import ActorFwd, ReplicaActorFwd

    config, models = context.config, context.models
    if not config.fully_async:
        return ActorFwd(config, model=models.trainer(), bus=context.bus, temperature=config.rollout_temperature)
    role = ReplicaActorFwd(config, model=models.replica(), bus=context.bus, temperature=config.rollout_temperature)
    models.subscribe("actor_fwd", role)
    return role


def _actor(context: RoleContext) -> Actor | SavedActor:
    from relax_core.roles.actor import Actor, SavedActor

    return Actor(context.config, context.models, context.bus) if context.config.trains else SavedActor(context.models)


ROLLOUT = Role(name="rollout", build=_rollout)
ACTOR = Role(name="actor", build=_actor)
_BUILT_IN: list[Role[Any]] = [
    ROLLOUT,
    StageRole(name="reference", build=_reference, writes=("ref_log_probs",), streams=True, model_setting="ref_load"),
    StageRole(
        name="teacher", build=_teacher, writes=("teacher_log_probs",), streams=True, model_setting="opd_teacher_load"
    ),
    LearnerRole(name="critic", build=_critic, writes=("values",), model_setting="critic_load"),
    StageRole(
        name="advantages",
        build=_advantages,
        reads=advantage_fields,
        writes=("advantages", "returns"),
        streams=True,
        has_model=False,
    ),
    StageRole(name="actor_fwd", build=_actor_fwd, reads=lambda _: ["advantages"], writes=("log_probs",)),
    ACTOR,
]
ROLES = {role.name: role for role in _BUILT_IN}


def register_role(role: Role[Any]) -> None:
    """Add a role to the table. Stages run in the order of their registration, and a known name keeps its place."""
    if role.name in (ROLLOUT.name, ACTOR.name) or not role.name.isidentifier():
        raise InputError(f"A role of your own cannot be named '{role.name}'.")
    for other in stages(list(ROLES.values())):
        if isinstance(role, StageRole) and other.name != role.name and set(role.writes) & set(other.writes):
            raise InputError(f"{other.name} already writes {other.writes}. To replace it, give your role its name.")
    ROLES[role.name] = role


def stages(roles: Sequence[Role[Any]]) -> list[StageRole[Stage]]:
    return [role for role in roles if isinstance(role, StageRole)]


def needed_roles(config: JobConfig) -> list[Role[Any]]:
    """In the order in which a sample meets them: the Rollout, the roles that it calls, the stages and the Actor."""
    read, needed = set(loss_fields(config, config)), []  # This also imports the plugins, which may register roles.
    for stage in reversed(stages(list(ROLES.values())) if config.trains else []):
        if not stage.writes or read.intersection(stage.writes):
            read.update(stage.reads(config))
            needed.append(stage)
    called = [
        role
        for role in ROLES.values()
        if not isinstance(role, StageRole) and role is not ACTOR
        if role.model_setting is None or getattr(config, role.model_setting, None)
    ]
    return [*called, *reversed(needed), ACTOR]


def streamed_roles(config: JobConfig) -> frozenset[str]:
    """The stages that stream. One that reads what a critic writes, say, has to wait for the critic's turn."""
    streamed: set[str] = set()
    late: set[str] = set()
    for stage in stages(config.roles):
        if stage.streams and late.isdisjoint(stage.reads(config)):
            streamed.add(stage.name)
        else:
            late.update(stage.writes)
    return frozenset(streamed)
