"""The public face: a learner, perhaps a predictor, and the experience they learn from."""

import logging
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from gsp_agents import own_modules, storage
from gsp_agents.actions import in_task_units, random_indices
from gsp_agents.config import ConfigSource, actor_config
from gsp_agents.environment import Array, Spec, Step, StepError
from gsp_agents.experience import Experience
from gsp_agents.fit import check_fit
from gsp_agents.learners import build_learner
from gsp_agents.learners.learner import Learner
from gsp_agents.networks import require_finite
from gsp_agents.parts import NO_PARTS, Parts
from gsp_agents.policy import Policy
from gsp_agents.predictor_training import Regression, Reinforcement
from gsp_agents.predictors import build_predictor
from gsp_agents.sizes import FLOAT_BYTES, Sizes
from gsp_agents.team import Ablation, Team

logger = logging.getLogger(__name__)

_FINAL_LR_SHARE = 0.02
_OTHER_RULES = "The saved replay was gathered under other action masks or integer actions, so replay starts empty."


class Actor:
    """One policy shared by all robots. `config` is an `ActorConfig`, a mapping or the path of a YAML file."""

    def __init__(self, config: ConfigSource, spec: Spec, parts: Parts = NO_PARTS) -> None:
        self.config = config = actor_config(config)
        self.spec = spec
        check_fit(config, spec, parts)
        self.device = device = _choose_device(config.device)
        self.steps = 0
        """Decisions so far, summed over worlds."""
        self.updates = 0
        self.episodes = 0
        """Those that were played to their end, summed over worlds."""
        self._rng = rng = np.random.default_rng(config.seed)
        weight_seed, replay_seed, gsp_seed = rng.integers(2**63, size=3).tolist()
        sizes = Sizes.of(config, spec, parts)

        self._gsp: Regression | Reinforcement | None = None
        # Weights are drawn on the CPU, the same for every device, and the caller's generator is left as it was.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(weight_seed)
            if parts.learner:
                self._learner = _checked(parts.learner(config, sizes.inputs, spec, device))
            else:
                self._learner = build_learner(config, sizes.inputs, spec, device, rng)
            predictor = build_predictor(config, sizes, parts) if config.gsp else None
            if predictor is not None:
                shared = (config, predictor, sizes, spec.streams, device, gsp_seed)
                self._gsp = Reinforcement(*shared, rng) if config.gsp_training == "ddpg" else Regression(*shared)
        self._has_own_learner = parts.learner is not None
        self._own_predictor = predictor if parts.predictor else None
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
            fallen = max(config.epsilon - config.eps_min, 0) * self.episodes / config.eps_decay_episodes
        else:
            fallen = config.eps_dec * self.updates
        return max(config.epsilon - fallen, min(config.eps_min, config.epsilon))

    @property
    def policy(self) -> nn.Module:
        """The live networks that act, for their `parameters()`. `team` runs them."""
        return self._policy

    @property
    def bytes_heard(self) -> int:
        """By each robot in a step, from the others, as float32."""
        return self._policy.sizes.received * FLOAT_BYTES

    def begin_in(self, spec: Spec) -> None:
        """Break off the episodes under way, as the next step comes from a task that was reset.

        Its spec may state rules for actions that this actor's lacks, as after loading a format 1 file. Any other
        difference raises ValueError.
        """
        before = self.spec
        without_rules = replace(spec, action_mask=False, integer_actions=False, action_start=before.action_start)
        if before not in (spec, without_rules):
            raise ValueError(f"the actor was built for {before}, but the environment is {spec}")
        if self.steps:
            lost = Step.lost(before, np.arange(before.worlds))
            self._experience.add(lost, self._team.choose(lost))
        self.spec = self._policy.spec = spec
        if before.action_rules != spec.action_rules:
            logger.warning(_OTHER_RULES)
            self._experience = Experience(self._team, self._gsp, int(self._rng.integers(2**63)))

    def act(self, step: Step) -> Array:
        """Remember what `step` says of the last actions, and return the next ones, exploration included."""
        if step.action_mask is not None and not self.spec.action_mask:
            raise StepError("the step has an action_mask, so this actor's Spec needs action_mask=True")
        choices = self._team.choose(step)
        choices = choices._replace(action=self._explore(choices.action, choices.allowed))
        self._experience.add(step, choices)
        self.steps += len(step.world_ids)
        self.episodes += int(np.count_nonzero((step.terminated | step.truncated) & ~step.interrupted))
        return in_task_units(choices.action, self.spec)

    def learn(self) -> dict[str, Tensor]:
        """One update, and its figures. There is none during the warm-up, or with less than a batch to learn from."""
        config, buffer = self.config, self._experience.buffer
        if self.steps < config.warmup or len(buffer) < config.batch_size:
            return {}
        self.updates += 1
        if not self._has_own_learner and self._own_predictor is None:
            return self._update()
        with own_modules.updating(self._own_predictor, self.device, config.seed, self.updates):
            return self._update()

    def team(
        self, worlds: int | None = None, *, ablation: Ablation | None = None, seed: int = 0
    ) -> Callable[[Step], Array]:
        """A function from steps to the current policy's actions, with memories of its own. It stores nothing.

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
        """Write one safetensors file with all that is needed to go on exactly, replay buffers included.

        Weights that are not finite raise FloatingPointError. No failure harms a file that is already there.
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
        groups = {"policy": _arrays(self._policy), "trained": _arrays(self._trained), "episodes": self._episodes()}
        groups |= {name: buffer.state(copy=False) for name, buffer in self._buffers().items()}
        groups["optimizers"] = own_modules.optimizer_arrays(self._learner)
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
        """Go on from a saved actor with these settings, which may differ from its own in rates and the like.

        A file that is damaged or does not fit raises ValueError, and changes nothing.
        """
        header, groups = storage.read(path, "actor")
        _require_same_shapes(path, _arrays(self._trained) | self._episodes(), groups["trained"] | groups["episodes"])
        if self.saved_spec(path).action_rules == self.spec.action_rules:
            self._restore_experience(path, groups)
        else:
            logger.warning(_OTHER_RULES)
        self._restore_trained(groups)
        self.steps, self.updates, self._rng.bit_generator.state = header["steps"], header["updates"], header["rng"]
        self.episodes = header.get("episodes", 0)  # Format 1 did not count them.

    def restore_policy(self, path: storage.PathLike) -> None:
        """Take only the weights that act, to evaluate or export them. The scenario and number of worlds may differ."""
        _, groups = storage.read(path, "actor", only=["policy"])
        _require_same_shapes(path, _arrays(self._policy), groups["policy"])
        _load(self._policy, groups["policy"])

    def restore_networks(self, path: storage.PathLike) -> None:
        """Take all that was learned, to train on from it. Experience and counters stay this actor's own."""
        _, groups = storage.read(path, "actor", only=["trained", "optimizers"])
        _require_same_shapes(path, _arrays(self._trained), groups["trained"])
        self._restore_trained(groups)

    def _restore_trained(self, groups: storage.Groups) -> None:
        _load(self._trained, groups["trained"])
        own_modules.restore_optimizers(self._learner, groups.get("optimizers", {}))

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
        for name, array in self._episodes().items():
            array[...] = groups["episodes"][name]

    def _update(self) -> dict[str, Tensor]:
        config, buffer = self.config, self._experience.buffer
        lr_share = self._lr_share()
        batch = buffer.sample(config.batch_size, importance_exponent=config.importance_exponent)
        figures, errors = self._learner.update(batch, self.updates, lr_share)
        if self._has_own_learner:  # Summed as they come, losses would keep every update's graph alive.
            figures = {name: torch.as_tensor(figure).detach() for name, figure in figures.items()}
        if config.priority_exponent:
            if not errors.isfinite().all():
                raise FloatingPointError("the values are no longer finite")
            buffer.update_priorities(batch.index, errors.detach().abs().cpu().numpy())
        # With a long horizon, the first label may come after the learner's first updates.
        if self._gsp is not None and len(self._gsp.buffer) and self.updates % config.gsp_learning_frequency == 0:
            figures["predictor_loss"] = self._gsp.update(lr_share)
        return figures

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

    def _episodes(self) -> dict[str, Array]:
        """The live arrays that describe episodes under way."""
        return self._team.arrays() | self._experience.last | self._experience.horizon.arrays


def _checked(learner: object) -> Learner:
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
