"""The table of roles. Both runtimes, the layout and the Controller read it.

Settings are checked against the table, so no role's module may import torch at its top.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast, get_args

from relax_core.errors import InputError, suggest
from relax_core.offline.actor import OfflineActor, SavedOfflineActor
from relax_core.offline.rollout import OfflineRollout
from relax_core.roles.actor import Actor, SavedActor
from relax_core.roles.advantages import Advantages
from relax_core.roles.critic import Critic
from relax_core.roles.log_probs import ActorFwd, Reference, ReplicaActorFwd, Teacher, UpdatedReference
from relax_core.roles.producer import Producer
from relax_core.roles.role import LearnerRole, Role, RoleContext, Stage, StageRole
from relax_core.roles.rollout import Rollout
from relax_core.seams.bus import SampleField

if TYPE_CHECKING:
    from relax_core.job_config import JobConfig


def _build_actor(context: RoleContext) -> Actor | SavedActor:
    if context.config.is_offline:
        return OfflineActor(context) if context.config.trains else SavedOfflineActor(context)
    return Actor(context) if context.config.trains else SavedActor(context)


def _build_rollout(context: RoleContext) -> Rollout:
    if context.rank:  # The first process decides for the others, which answer only the calls that a Producer has.
        return cast(Rollout, Producer(context, context.task()))
    return OfflineRollout(context) if context.config.is_offline else Rollout(context)


ROLLOUT = Role(name="rollout", build=_build_rollout)
ACTOR = Role(name="actor", build=_build_actor)
_REFERENCE: StageRole[Stage] = StageRole(
    name="reference", build=Reference, writes=("ref_log_probs",), streams=True, splits=True, model_setting="ref_load"
)
_UPDATED_REFERENCE = replace(_REFERENCE, build=UpdatedReference, streams=False, needs_trainer=True)
_BUILT_IN: list[Role[Any]] = [
    ROLLOUT,
    _REFERENCE,
    StageRole(
        name="teacher",
        build=Teacher,
        writes=("teacher_log_probs", "teacher_top_log_probs"),
        streams=True,
        splits=True,
        model_setting="opd_teacher_load",
    ),
    LearnerRole(name="critic", build=Critic, writes=("values",), model_setting="critic_load"),
    StageRole(
        name="advantages",
        build=Advantages,
        reads=lambda config: config.advantage_fields,
        writes=("advantages", "returns"),
        streams=True,
        splits=True,
        has_model=False,
    ),
    StageRole(
        name="actor_fwd",
        build=lambda context: ReplicaActorFwd(context) if context.config.fully_async else ActorFwd(context),
        reads=lambda _: ["advantages"],
        writes=("log_probs", "routed_experts"),
        splits=True,
    ),
    ACTOR,
]
ROLES = {role.name: role for role in _BUILT_IN}


def register_role(role: Role[Any]) -> None:
    """Add a role to the table. Stages run in the order of their registration, and a known name keeps its place."""
    if role.name in (ROLLOUT.name, ACTOR.name, "bus", "controller") or not role.name.isidentifier():
        raise InputError(f"A role of your own cannot be named '{role.name}'.")
    for other in stages(ROLES.values()):
        if isinstance(role, StageRole) and other.name != role.name and set(role.writes) & set(other.writes):
            raise InputError(f"{other.name} already writes {other.writes}. To replace it, give your role its name.")
    ROLES[role.name] = role


def stages(roles: Iterable[Role[Any]]) -> list[StageRole[Stage]]:
    return [role for role in roles if isinstance(role, StageRole)]


def needed_roles(config: JobConfig) -> list[Role[Any]]:
    """In the order in which a sample meets them: the Rollout, the roles that it calls, the stages and the Actor."""
    read, needed = set(config.loss_fields), []  # This also imports the plugins, which may register roles.
    # An offline run's evaluation computes the loss, so it needs the stages that the loss reads.
    for stage in reversed(stages(ROLES.values()) if config.trains or config.is_offline else []):
        if (config.trains and not stage.writes) or read.intersection(stage.writes):
            read.update(stage.reads(config))
            moves = "ref_log_probs" in stage.writes and config.ref_update_interval and not config.is_offline
            needed.append(_moving(stage) if moves else stage)
    written: set[str] = set()
    for stage in reversed(needed):  # A stage would wait for ever for a field that no earlier one writes.
        if missing := sorted(set(stage.reads(config)) - written):
            hint = suggest(missing[0], get_args(SampleField))
            raise InputError(f"The role {stage.name} reads '{missing[0]}', which no earlier stage writes. {hint}")
        written.update(stage.writes)
    if config.trains and (missing := sorted(set(config.loss_fields) - written)):
        raise InputError(f"The actor reads '{missing[0]}', which no stage writes.")
    called = [
        role
        for role in ROLES.values()
        if not isinstance(role, StageRole) and role is not ACTOR
        if role.model_setting is None or getattr(config, role.model_setting, None)
    ]
    return [*called, *reversed(needed), ACTOR]


def _moving(reference: StageRole[Stage]) -> StageRole[Stage]:
    if reference is not _REFERENCE:
        raise InputError("ref_update_interval moves the built-in reference, which a plugin has replaced.")
    return _UPDATED_REFERENCE


def streamed_roles(config: JobConfig) -> frozenset[str]:
    """The stages that stream. One that reads what a critic writes, say, has to wait for the critic's turn.

    So has one with a model in the trainer's processes.
    """
    streamed: set[str] = set()
    late: set[str] = set()
    for stage in stages(config.roles):
        if stage.streams and (config.fully_async or not stage.has_model) and late.isdisjoint(stage.reads(config)):
            streamed.add(stage.name)
        else:
            late.update(stage.writes)
    return frozenset(streamed)
