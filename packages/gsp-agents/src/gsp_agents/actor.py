"""The agent: a learner, an optional GSP predictor, and the experience that they learn from."""

import logging
import math
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from gsp_agents import storage
from gsp_agents.actions import in_task_units
from gsp_agents.config import ActorConfig, ConfigSource, actor_config
from gsp_agents.end_to_end import EndToEnd
from gsp_agents.environment import Array, Spec, Step, StepError
from gsp_agents.experience import Experience
from gsp_agents.exploration import epsilon_at, explored
from gsp_agents.learners import build_learner
from gsp_agents.learners.learner import Learner
from gsp_agents.networks import require_finite
from gsp_agents.parts import NO_PARTS, Parts, optimizer_arrays, restore_optimizers, seeded_update
from gsp_agents.policy import Policy
from gsp_agents.predictors import DdpgTrainer, RegressionTrainer, build_predictor
from gsp_agents.requirements import check_compatible
from gsp_agents.sizes import Sizes
from gsp_agents.stores.store import Choices
from gsp_agents.team import Ablation, Team

logger = logging.getLogger(__name__)

_FINAL_LR_SHARE = 0.02
# Trained networks would overfit the first few episodes, which are all that replay holds, and forget the rest.
_WARMUP_EPISODES = 100
_FORMAT_1_WARMUP_STEPS = 6000  # That format counts no episodes. These are about 100 of the transport task's.
_REPLAY_DROPPED = "The saved replay was gathered under other action masks or integer actions, so replay starts empty."


class Actor:
    """One policy shared by all robots. `config` is an `ActorConfig`, a mapping or the path of a YAML file."""

    def __init__(self, config: ConfigSource, spec: Spec, parts: Parts = NO_PARTS) -> None:
        self.config = config = actor_config(config)
        self.spec = spec
        check_compatible(config, spec, parts)
        self.device = device = _choose_device(config.device)
        self.steps = 0
        """Environment steps so far, summed over worlds."""
        self.updates = 0
        self.episodes = 0
        """Completed episodes, summed over worlds."""
        self._default_lr_warmup = 0
        self._rng = rng = np.random.default_rng(config.seed)
        weight_seed, replay_seed, gsp_seed = rng.integers(2**63, size=3).tolist()
        sizes = Sizes.of(config, spec, parts)

        self._gsp: RegressionTrainer | DdpgTrainer | None = None
        # Initialise weights on the CPU, so that every device gets the same ones, and restore the caller's generator.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(weight_seed)
            predictor = build_predictor(config, sizes, parts) if config.gsp and config.gsp_end_to_end else None
            if parts.learner:
                self._learner = _require_learner(parts.learner(config, sizes.inputs, spec, device), config)
            else:
                end_to_end = None if predictor is None else EndToEnd(config, predictor, sizes.window)
                self._learner = build_learner(config, sizes.inputs, spec, device, rng, sizes.predicted, end_to_end)
            if config.gsp and predictor is None:
                predictor = build_predictor(config, sizes, parts)
            if predictor is not None:
                # A custom predictor may branch on its values or draw random numbers, so torch runs it.
                uncompiled = {"compile": False, "cuda_graphs": False} if parts.predictor else {}
                shared = (config.model_copy(update=uncompiled), predictor, sizes, device, gsp_seed)
                self._gsp = DdpgTrainer(*shared, rng) if config.gsp_training == "ddpg" else RegressionTrainer(*shared)
        self._has_custom_learner = parts.learner is not None
        self._custom_predictor = predictor if parts.predictor else None
        self._trained = nn.ModuleDict({"learner": self._learner} | ({"gsp": self._gsp} if self._gsp else {}))
        self._policy = Policy(config, spec, parts, self._learner.head, predictor)
        self._team = Team(self._policy, spec.worlds, rng)
        self._experience = Experience(self._team, self._gsp, replay_seed)
        if spec.action_mask and not self._policy.head_takes_mask:
            logger.warning(
                "Your learner's head takes no action_mask, so each masked choice becomes the first allowed action. "
                "To learn well, apply action_mask in the head and batch.next_action_mask in the update."
            )

    @property
    def epsilon(self) -> float:
        return epsilon_at(self.config, self.updates, self.episodes)

    @property
    def lr_warmup_steps(self) -> int:
        """The setting or, if it is unset, the length that `restore_networks` chose."""
        return self._default_lr_warmup if self.config.lr_warmup_steps is None else self.config.lr_warmup_steps

    @property
    def policy(self) -> nn.Module:
        """The networks that act, as one torch module. To run them, use `team`."""
        return self._policy

    @property
    def bytes_heard(self) -> int:
        """The bytes that each robot receives from the others in one step."""
        return self._policy.sizes.received

    @property
    def bytes_without_replay(self) -> int:
        """An upper bound on the arrays that `save` writes besides the buffers."""
        weights = [*self._policy.state_dict().values(), *self._trained.state_dict().values()]
        # A torch optimizer allocates its state at its first step. Adam's is twice the weights.
        to_come = 2 * self._has_custom_learner * sum(weight.nbytes for weight in self._learner.parameters())
        return sum(array.nbytes for array in (*weights, *self._episode_state().values())) + to_come

    def reset_episodes(self, spec: Spec) -> None:
        """Interrupt the episodes under way, because the next step comes from an environment that was reset.

        `spec` may add action masks or integer actions, which a format 1 file does not record. Any other difference
        from this actor's spec raises ValueError.
        """
        before = self.spec
        without_rules = replace(spec, action_mask=False, integer_actions=False, action_start=before.action_start)
        if before not in (spec, without_rules):
            raise ValueError(f"the actor was built for {before}, but the environment is {spec}")
        if self.steps:
            interruption = Step.interruption(before, np.arange(before.worlds))
            self._experience.add(interruption, self._choose(interruption))
        self.spec = self._policy.spec = spec
        if before.action_rules != spec.action_rules:
            logger.warning(_REPLAY_DROPPED)
            self._experience = Experience(self._team, self._gsp, int(self._rng.integers(2**63)))

    def act(self, step: Step) -> Array:
        """Store the transitions that `step` completes, and return the next actions, with exploration."""
        if step.action_mask is not None and not self.spec.action_mask:
            raise StepError("the step has an action_mask, so this actor's Spec needs action_mask=True")
        choices = self._choose(step)
        choices = choices._replace(
            action=explored(
                choices.action,
                choices.allowed,
                self.config,
                self.spec,
                self._rng,
                steps=self.steps,
                epsilon=self.epsilon,
            )
        )
        self._experience.add(step, choices)
        self.steps += len(step.world_ids)
        self.episodes += int(np.count_nonzero((step.terminated | step.truncated) & ~step.interrupted))
        return in_task_units(choices.action, self.spec)

    def learn(self) -> dict[str, Tensor]:
        """Take one update and return its metrics. It does nothing in the warm-up, or without a batch or a rollout."""
        config = self.config
        if self.steps < config.warmup and not config.scheme.is_on_policy:
            return {}
        if (batch := self._experience.store.batch()) is None:
            return {}
        self.updates += 1
        if not self._has_custom_learner and self._custom_predictor is None:
            return self._update(batch)
        with seeded_update(self._custom_predictor, self.device, config.seed, self.updates):
            return self._update(batch)

    def team(
        self, worlds: int | None = None, *, ablation: Ablation | None = None, seed: int = 0
    ) -> Callable[[Step], Array]:
        """The current policy without exploration, with its own recurrent state. It adds nothing to replay.

        An `ablation` gives the learner zero, or the target's newest true value, in place of the prediction.
        `seed` chooses which messages are lost.
        """
        return Team(self._policy, worlds or self.spec.worlds, np.random.default_rng(seed), ablation)

    def export_onnx(self, folder: storage.PathLike, *, task: Mapping[str, Any] | None = None) -> None:
        """Write what one robot needs to run the policy under onnxruntime.

        `task` goes into policy.json as it is: settings of the simulator that a robot must match.
        """
        from gsp_agents.onnx_export import export_policy

        export_policy(self._policy, folder, task)

    def export_c(
        self,
        folder: storage.PathLike,
        *,
        task: Mapping[str, Any] | None = None,
        int8: bool = False,
        dry_run: bool = False,
    ) -> None:
        """Write one robot's policy as a C file and its header, which notes `task`. A `dry_run` only checks.

        A policy that has no form in C raises ValueError, and a file that no export wrote raises FileExistsError.
        """
        from gsp_agents.c_export import export_policy

        export_policy(self._policy, folder, task, int8=int8, dry_run=dry_run)

    def save(self, path: storage.PathLike) -> None:
        """Write one safetensors file with all that is needed to resume exactly, replay buffers included.

        Weights that are not finite raise FloatingPointError. A failure leaves an existing file unchanged.
        """
        require_finite(self._trained)
        header = {
            "config": self.config.model_dump(mode="json"),
            "spec": asdict(self.spec),
            "parts": self._policy.parts.given,
            "steps": self.steps,
            "updates": self.updates,
            "episodes": self.episodes,
            "default_lr_warmup": self._default_lr_warmup,
            "rng": self._rng.bit_generator.state,
        }
        groups = {
            "policy": _arrays(self._policy),
            "trained": _arrays(self._trained),
            "episodes": self._episode_state(),
            **{name: buffer.state(copy=False) for name, buffer in self._buffers().items()},
            "optimizers": optimizer_arrays(self._learner),
        }
        storage.write(path, "actor", header, groups)

    @classmethod
    def load(cls, path: storage.PathLike, *, device: str = "auto", parts: Parts = NO_PARTS) -> Self:
        """The actor that `save` wrote, on any device. The file holds no code, so its `parts` must be given again."""
        header, _ = storage.read(path, "actor", only=())
        if missing := [name for name in header["parts"] if name not in parts.given]:
            raise ValueError(f"{path} was trained with parts of your own. Pass them again: {', '.join(missing)}.")
        actor = cls(header["config"] | {"device": device}, cls.saved_spec(path), parts)
        actor.restore(path)
        return actor

    @staticmethod
    def saved_spec(path: storage.PathLike) -> Spec:
        """The spec that a saved actor was trained with. Only the file's header is read."""
        return TypeAdapter(Spec).validate_python(storage.read(path, "actor", only=())[0]["spec"])

    def restore(self, path: storage.PathLike) -> None:
        """Resume from a saved actor. This actor's settings stay, and may differ in learning rates and the like.

        A file that is damaged or does not fit raises ValueError, and changes nothing.
        """
        header, groups = storage.read(path, "actor")
        _require_same_shapes(
            path, _arrays(self._trained) | self._episode_state(), groups["trained"] | groups["episodes"]
        )
        if self.saved_spec(path).action_rules == self.spec.action_rules:
            self._restore_experience(path, groups)
        else:
            logger.warning(_REPLAY_DROPPED)
        self._restore_trained(groups)
        self.steps, self.updates, self._rng.bit_generator.state = header["steps"], header["updates"], header["rng"]
        self.episodes = header.get("episodes", 0)  # Format 1 did not count them.
        self._default_lr_warmup = header.get("default_lr_warmup", 0)

    def restore_policy(self, path: storage.PathLike) -> None:
        """Load only the policy's weights, to evaluate or export them. The scenario and number of worlds may differ."""
        _, groups = storage.read(path, "actor", only=["policy"])
        _require_same_shapes(path, _arrays(self._policy), groups["policy"])
        _load(self._policy, groups["policy"])

    def restore_networks(self, path: storage.PathLike) -> None:
        """Load all networks and optimizer state, for fine-tuning. Replay buffers and counters are not loaded.

        The learning rates then warm up, unless `lr_warmup_steps` is 0.
        """
        header, groups = storage.read(path, "actor", only=["trained", "optimizers"])
        _require_same_shapes(path, _arrays(self._trained), groups["trained"])
        self._restore_trained(groups)
        self._default_lr_warmup = _fine_tuning_warmup(header)

    def _restore_trained(self, groups: storage.Groups) -> None:
        _load(self._trained, groups["trained"])
        restore_optimizers(self._learner, groups.get("optimizers", {}))

    def _restore_experience(self, path: storage.PathLike, groups: storage.Groups) -> None:
        buffers = {name: copy(buffer) for name, buffer in self._buffers().items()}
        for name, buffer in buffers.items():
            try:
                buffer.restore(groups.get(name, {}))
            except ValueError as error:
                raise ValueError(f"{path} does not fit these settings: {error}.") from None
        self._experience.store.buffer = buffers["replay"]
        if self._gsp is not None:
            self._gsp.buffer = buffers["gsp_replay"]
        for name, array in self._episode_state().items():
            array[...] = groups["episodes"][name]

    def _choose(self, step: Step) -> Choices:
        sample = self.config.scheme.exploration == "sampling"
        if not (sample and self._has_custom_learner):
            return self._team.choose(step, sample=sample)
        with seeded_update(None, self.device, int(self._rng.integers(2**63)), 0):
            return self._team.choose(step, sample=True)

    def _update(self, batch: Any) -> dict[str, Tensor]:
        config, lr_share = self.config, self._lr_warmup() * self._lr_decay()
        metrics, errors = self._learner.update(batch, self.updates, lr_share)
        if self._has_custom_learner:  # The loop sums these, which would otherwise keep every autograd graph alive.
            metrics = {name: torch.as_tensor(value).detach() for name, value in metrics.items()}
        if config.priority_exponent and not config.scheme.is_on_policy:
            if errors is None:
                raise StepError("Your learner's update gave no errors, which priority_exponent needs.")
            if not errors.isfinite().all():
                raise FloatingPointError("the values are no longer finite")
            self._experience.buffer.update_priorities(batch.index, errors.detach().abs().cpu().numpy())
        # With a long horizon, the first label may come after the learner's first updates.
        if self._gsp is not None and len(self._gsp.buffer) and (count := self._predictor_updates(batch)):
            losses = [self._gsp.update(lr_share) for _ in range(count)]
            metrics["predictor_loss"] = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
        return metrics

    def _predictor_updates(self, batch: Any) -> int:
        """One for every `gsp_learning_frequency` gradient steps of the learner."""
        config = self.config
        if config.scheme.is_on_policy:
            gradient_steps = config.ppo_epochs * int(batch.valid.sum()) / config.batch_size
            return math.ceil(gradient_steps / config.gsp_learning_frequency)
        return int(self.updates % config.gsp_learning_frequency == 0)

    def _lr_warmup(self) -> float:
        return self.steps / self.lr_warmup_steps if self.steps < self.lr_warmup_steps else 1.0

    def _lr_decay(self) -> float:
        config = self.config
        if config.lr_decay_steps:
            return max(1 - self.steps / config.lr_decay_steps, _FINAL_LR_SHARE)
        if config.lr_decay_episodes:
            return max(1 - self.episodes / config.lr_decay_episodes, _FINAL_LR_SHARE)
        return 1.0

    def _buffers(self) -> dict[str, Any]:
        return {"replay": self._experience.buffer} | ({"gsp_replay": self._gsp.buffer} if self._gsp else {})

    def _episode_state(self) -> dict[str, Array]:
        """The arrays, not copies, that hold the state of the episodes under way."""
        return (
            self._team.arrays()
            | self._experience.last
            | self._experience.horizon.arrays
            | self._experience.store.arrays
        )


def _fine_tuning_warmup(header: Mapping[str, Any]) -> int:
    """The steps that the saved actor took for that many episodes, or all of its steps if it played fewer.

    An episode's steps are much alike, so episodes measure how varied replay is, however long a step lasts.
    """
    if "episodes" not in header:
        return _FORMAT_1_WARMUP_STEPS
    steps = header["steps"] * _WARMUP_EPISODES // max(header["episodes"], _WARMUP_EPISODES)
    return int(max(steps, header.get("default_lr_warmup", 0)))  # It may be a short fine-tuning run itself.


def _require_learner(learner: object, config: ActorConfig) -> Learner:
    if not isinstance(learner, Learner) or not hasattr(learner, "head"):
        raise ValueError(f"Your learner should be a gsp_agents.Learner with a head, not {type(learner).__name__}.")
    if config.scheme.exploration == "sampling" and not hasattr(learner.head, "sample"):
        raise ValueError(f"Under {config.learning_scheme}, your learner's head needs a sample method to explore with.")
    return learner


def _choose_device(name: str) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type != "cpu" and (device.index or 0) >= torch.get_device_module(device).device_count():
        raise ValueError(f"device: there is no {name} on this machine.")
    return device


def _arrays(module: nn.Module) -> dict[str, Array]:
    return {name: tensor.cpu().numpy() for name, tensor in module.state_dict().items()}


def _load(module: nn.Module, arrays: dict[str, Array]) -> None:
    module.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})


def _require_same_shapes(path: storage.PathLike, ours: dict[str, Array], saved: dict[str, Array]) -> None:
    for name in (*ours, *saved):
        here, there = (arrays[name].shape if name in arrays else "absent" for arrays in (ours, saved))
        if here != there:
            raise ValueError(f"{path} does not fit these settings: {name} is {there} in it, and {here} here.")
