"""The one schema behind flags, YAML files and `train`."""

from collections.abc import Iterable
from typing import Self

from pydantic import ConfigDict, PrivateAttr, model_validator

from gsp_agents import ActorConfig, CoppeliaConfig, ExternalConfig, ExternalSimulator, Simulator, simulator_names
from runkit import Layer, UsageError, WandbConfig, resolve
from runkit.sweep import SweepConfig
from swarm_app.custom import CustomConfig
from swarm_app.run_config import RayConfig, RunConfig
from swarm_app.task import TaskConfig, foreign_keys, registering_module, simulator_type
from swarm_sim import PUBLISHED_DEGREES, TransportConfig

_DEFAULT_EVAL_EPISODES = 100


class SwarmConfig(
    TaskConfig,
    ExternalConfig,
    CoppeliaConfig,
    RunConfig,
    SweepConfig,
    RayConfig,
    TransportConfig,
    ActorConfig,
    CustomConfig,
    WandbConfig,
):
    """Every setting of a run."""

    model_config = ConfigDict(defer_build=True)
    _asked: frozenset[str] = PrivateAttr(frozenset())

    @property
    def asked(self) -> frozenset[str]:
        """The keys that were chosen for this invocation, as opposed to inherited."""
        return self._asked

    def asked_for(self, keys: Iterable[str]) -> Self:
        config = self.model_copy()
        config._asked = frozenset(keys)
        return config

    @property
    def simulator_type(self) -> type[Simulator]:
        return simulator_type(self.simulator)

    def make_simulator(self) -> Simulator:
        """The simulator with its share of the settings. Its `model_fields_set` are those that were asked for."""
        kind = self.simulator_type
        values = {key: getattr(self, key) for key in kind.model_fields if key in type(self).model_fields}
        return resolve(kind, Layer(values, "", defaults=frozenset(values.keys() - self.asked)))

    @property
    def is_external(self) -> bool:
        return issubclass(self.simulator_type, ExternalSimulator)

    @property
    def episodes_evaluated(self) -> int:
        return self.eval_episodes or (0 if self.is_external and self.trains else _DEFAULT_EVAL_EPISODES)

    def changed(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that are not at their defaults."""
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]

    def check_scenario(self) -> None:
        """Left to the simulator, which `check_task` builds."""

    def check_task(self) -> None:
        """Raises UsageError for settings that the simulator does not take."""
        name = self.simulator
        keys = self.changed(foreign_keys(self.simulator_type))
        # GSP-RL's files and stored runs give the published angle explicitly, whatever their task.
        if keys := [key for key in keys if (key, getattr(self, key)) != ("prox_filter_angle_deg", PUBLISHED_DEGREES)]:
            hint = f" Any name but {', '.join(simulator_names())} is taken for a Gymnasium id."
            if name in simulator_names() or ":" in name:
                hint = ""
            raise UsageError(f"{keys[0]} has no meaning for the simulator {name}.{hint}")
        scripted = self.make_simulator().scripted_policy(continuous=self.continuous)
        if self.baseline == "scripted" and not scripted:
            raise UsageError(f"baseline: the simulator {name} has no scripted policy. The built-in one has.")
        if self.eval_ablations and self.is_external:
            raise UsageError("eval_ablations: an external simulator cannot play the same starts again.")

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        if not registering_module(self.simulator):  # Reading a config runs no user code. `compose` checks those.
            self.check_task()
        return self

    @model_validator(mode="after")
    def _check_sweep(self) -> Self:
        if self.is_sweep and self.export_onnx:
            raise ValueError("export_onnx is for one run. Give --load one of the folders in the sweep's runs/.")
        if not self.is_sweep and self.ray_address is not None:
            raise ValueError("ray_address is for a sweep: set seeds or grid.")
        return self
