"""The agent: a learner, an optional GSP predictor, and the replay buffers that they learn from."""

import logging
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from gsp_agents import storage
from gsp_agents.actions import in_task_units, random_indices
from gsp_agents.config import ActorConfig, ConfigSource, actor_config
from gsp_agents.environment import Array, Spec, Step, StepError
from gsp_agents.experience import Experience
from gsp_agents.learners import build_learner
from gsp_agents.learners.learner import Learner
from gsp_agents.networks import require_finite
from gsp_agents.parts import NO_PARTS, Parts, optimizer_arrays, restore_optimizers, seeded_update
from gsp_agents.policy import Policy
from gsp_agents.predictors import DdpgTrainer, RegressionTrainer, build_predictor
from gsp_agents.sizes import FLOAT_BYTES, Sizes
from gsp_agents.team import Ablation, Team

logger = logging.getLogger(__name__)

_FINAL_LR_SHARE = 0.02
_REPLAY_DROPPED = "The saved replay was gathered under other action masks or integer actions, so replay starts empty."


class Actor:
    """One policy shared by all robots. `config` is an `ActorConfig`, a mapping or the path of a YAML file."""

    def __init__(self, config: ConfigSource, spec: Spec, parts: Parts = NO_PARTS) -> None:
        self.config = config = actor_config(config)
        self.spec = spec
        _check_compatible(config, spec, parts)
        self.device = device = _choose_device(config.device)
        self.steps = 0
        """Environment steps so far, summed over worlds."""
        self.updates = 0
        self.episodes = 0
        """Completed episodes, summed over worlds."""
        self._rng = rng = np.random.default_rng(config.seed)
        weight_seed, replay_seed, gsp_seed = rng.integers(2**63, size=3).tolist()
        sizes = Sizes.of(config, spec, parts)

        self._gsp: RegressionTrainer | DdpgTrainer | None = None
        # Initialise weights on the CPU, so that every device gets the same ones, and restore the caller's generator.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(weight_seed)
            if parts.learner:
                self._learner = _require_learner(parts.learner(config, sizes.inputs, spec, device))
            else:
                self._learner = build_learner(config, sizes.inputs, spec, device, rng)
            predictor = build_predictor(config, sizes, parts) if config.gsp else None
            if predictor is not None:
                shared = (config, predictor, sizes, device, gsp_seed)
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
        config = self.config
        if config.eps_decay_episodes:
            decay = max(config.epsilon - config.eps_min, 0) * self.episodes / config.eps_decay_episodes
        else:
            decay = config.eps_dec * self.updates
        return max(config.epsilon - decay, min(config.eps_min, config.epsilon))

    @property
    def policy(self) -> nn.Module:
        """The networks that act, as one torch module. To run them, use `team`."""
        return self._policy

    @property
    def bytes_heard(self) -> int:
        """The bytes that each robot receives from the others in one step, as float32."""
        return self._policy.sizes.received * FLOAT_BYTES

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
            self._experience.add(interruption, self._team.choose(interruption))
        self.spec = self._policy.spec = spec
        if before.action_rules != spec.action_rules:
            logger.warning(_REPLAY_DROPPED)
            self._experience = Experience(self._team, self._gsp, int(self._rng.integers(2**63)))

    def act(self, step: Step) -> Array:
        """Store the transitions that `step` completes, and return the next actions, with exploration."""
        if step.action_mask is not None and not self.spec.action_mask:
            raise StepError("the step has an action_mask, so this actor's Spec needs action_mask=True")
        choices = self._team.choose(step)
        choices = choices._replace(action=self._explore(choices.action, choices.allowed))
        self._experience.add(step, choices)
        self.steps += len(step.world_ids)
        self.episodes += int(np.count_nonzero((step.terminated | step.truncated) & ~step.interrupted))
        return in_task_units(choices.action, self.spec)

    def learn(self) -> dict[str, Tensor]:
        """Take one update and return its metrics. It does nothing during the warm-up or with less than a batch."""
        config, buffer = self.config, self._experience.buffer
        if self.steps < config.warmup or len(buffer) < config.batch_size:
            return {}
        self.updates += 1
        if not self._has_custom_learner and self._custom_predictor is None:
            return self._update()
        with seeded_update(self._custom_predictor, self.device, config.seed, self.updates):
            return self._update()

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

    def restore_policy(self, path: storage.PathLike) -> None:
        """Load only the policy's weights, to evaluate or export them. The scenario and number of worlds may differ."""
        _, groups = storage.read(path, "actor", only=["policy"])
        _require_same_shapes(path, _arrays(self._policy), groups["policy"])
        _load(self._policy, groups["policy"])

    def restore_networks(self, path: storage.PathLike) -> None:
        """Load all networks and optimizer state, for fine-tuning. Replay buffers and counters are not loaded."""
        _, groups = storage.read(path, "actor", only=["trained", "optimizers"])
        _require_same_shapes(path, _arrays(self._trained), groups["trained"])
        self._restore_trained(groups)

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
        self._experience.buffer = buffers["replay"]
        if self._gsp is not None:
            self._gsp.buffer = buffers["gsp_replay"]
        for name, array in self._episode_state().items():
            array[...] = groups["episodes"][name]

    def _update(self) -> dict[str, Tensor]:
        config, buffer = self.config, self._experience.buffer
        lr_share = self._lr_share()
        batch = buffer.sample(config.batch_size, importance_exponent=config.importance_exponent)
        metrics, errors = self._learner.update(batch, self.updates, lr_share)
        if self._has_custom_learner:  # The loop sums these, which would otherwise keep every autograd graph alive.
            metrics = {name: torch.as_tensor(value).detach() for name, value in metrics.items()}
        if config.priority_exponent:
            if not errors.isfinite().all():
                raise FloatingPointError("the values are no longer finite")
            buffer.update_priorities(batch.index, errors.detach().abs().cpu().numpy())
        # With a long horizon, the first label may come after the learner's first updates.
        if self._gsp is not None and len(self._gsp.buffer) and self.updates % config.gsp_learning_frequency == 0:
            metrics["predictor_loss"] = self._gsp.update(lr_share)
        return metrics

    def _lr_share(self) -> float:
        config = self.config
        if config.lr_decay_steps:
            return max(1 - self.steps / config.lr_decay_steps, _FINAL_LR_SHARE)
        if config.lr_decay_episodes:
            return max(1 - self.episodes / config.lr_decay_episodes, _FINAL_LR_SHARE)
        return 1.0

    def _explore(self, action: Array, allowed: Array | None) -> Array:
        rng, warming_up = self._rng, self.steps < self.config.warmup
        if count := self.spec.action_count:
            at_random = rng.random(action.shape) < (1.0 if warming_up else self.epsilon)
            return np.where(at_random, random_indices(rng, action.shape, count, allowed), action)
        if warming_up:
            return rng.uniform(-1, 1, action.shape).astype(np.float32)
        noisy: Array = action + self.config.noise * rng.standard_normal(action.shape, np.float32)
        return noisy.clip(-1, 1)

    def _buffers(self) -> dict[str, Any]:
        return {"replay": self._experience.buffer} | ({"gsp_replay": self._gsp.buffer} if self._gsp else {})

    def _episode_state(self) -> dict[str, Array]:
        """The arrays, not copies, that hold the state of the episodes under way."""
        return self._team.arrays() | self._experience.last | self._experience.horizon.arrays


def _require_learner(learner: object) -> Learner:
    if not isinstance(learner, Learner) or not hasattr(learner, "head"):
        raise ValueError(f"Your learner should be a gsp_agents.Learner with a head, not {type(learner).__name__}.")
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


def _check_compatible(config: ActorConfig, spec: Spec, parts: Parts) -> None:
    if config.continuous and spec.action_count:
        raise ValueError(f"learning_scheme: {config.learning_scheme} needs continuous actions. Use DQN or DDQN here.")
    if not config.continuous and not spec.action_count:
        raise ValueError(f"learning_scheme: {config.learning_scheme} needs discrete actions. Use DDPG, TD3 or RDDPG.")
    for_transport = {
        "gsp": config.gsp and not (parts.message and parts.target),
        "global_knowledge": config.global_knowledge,
        "observation_scaling": config.observation_scaling == "transport",
    }
    for key, is_set in for_transport.items():
        if is_set and not spec.transport:
            way = " Give it a message and a target of your own." if key == "gsp" else ""
            raise ValueError(
                f"{key}: this needs the transport task's sensors and payload, which this task lacks.{way}"
            )
    if config.gsp and config.gsp_target == "velocity" and not (parts.target or config.neighbors or config.broadcast):
        raise ValueError("gsp_target: each robot predicts the velocity in its own frame. Set broadcast or neighbors.")
