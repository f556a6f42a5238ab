"""Run a job from Python."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runkit import Layer, StopSignal, read_metrics
from swarm_app.config import SwarmConfig
from swarm_app.layering import compose

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RunResult:
    folder: Path | None = None
    """The run folder, if there is one."""
    metrics: list[dict[str, Any]] = field(default_factory=list)
    """The rows of `metrics.jsonl`, or the one row of an evaluation alone."""
    plan: dict[str, str] = field(default_factory=dict)
    """The task, learner and schedule in words."""
    exit_code: int = 0
    """128 plus the signal's number if one stopped the run early."""


def train(config: SwarmConfig | str | os.PathLike[str] | None = None, **settings: Any) -> RunResult:
    """Do what `train-swarm` does. `config` is a YAML file or a `SwarmConfig`; `settings` override it as flags do.

    A mistake raises `ValueError`, as does a simulator's NaN. Learning that diverges raises `FloatingPointError`.
    An outside simulator that falls silent or sends a malformed message raises `ConnectionError`, after a save.
    """
    if isinstance(config, SwarmConfig):
        return run(compose(Layer(config.model_dump(exclude_unset=True), "config"), Layer(settings, "train()")))
    return run(compose(None if config is None else Path(config), Layer(settings, "train()")))


def run(config: SwarmConfig, *, owns_process: bool = False) -> RunResult:
    """With `owns_process`, a second Ctrl-C ends the process."""
    if not config.export_only:
        config.destination.check()
    # Imported here, as they bring in torch: --help and a mistyped flag should not wait for it.
    from gsp_agents import Actor, Environment
    from swarm_app import actions, plan
    from swarm_app.environments import connect, expected_spec, open_environment
    from swarm_app.examiner import Examiner
    from swarm_app.lending import SharedWorlds
    from swarm_app.outside import OutsideWorlds, SimulatorError
    from swarm_app.saved_run import refusals_as_mistakes

    with ExitStack() as stack:
        stack.enter_context(_torch_set_up(config.threads))
        stop = StopSignal(owns_process=owns_process)
        start = actions.starting_point(config)
        origin = actions.fine_tuned(config, start)
        plan.check(config, start)
        environment: Environment | None = None
        outside: OutsideWorlds | None = None
        shared: SharedWorlds | None = None
        if not config.is_outside:
            environment = open_environment(config, config.num_worlds if config.trains else 1)
        elif not (config.dry_run or config.export_only):
            outside = connect(config, lambda: stop.requested)
            environment = shared = SharedWorlds(outside, lambda: stop.requested)
        if environment:
            spec = stack.enter_context(closing(environment)).spec
        else:
            spec = expected_spec(config, start or origin)
        plan.check_memory(config, spec)
        described = plan.describe(config, spec)
        with refusals_as_mistakes():
            actor = Actor(config, spec)
        if origin:
            actions.take_networks(actor, origin)
        if start and not config.trains:
            actions.take_policy(actor, start)
        if config.dry_run:
            return RunResult(plan=described)
        if config.export_only:
            actions.export(config, actor)
            return RunResult(folder=config.load, plan=described)

        for title, text in described.items():
            logger.info("%s: %s", title, text)
        assert environment
        examiner = Examiner(config, lambda: stop.requested, shared)
        if not shared:
            stack.callback(examiner.environment.close)
        if config.eval_only:
            row = actions.run_evaluation(config, actor, examiner, start, described)
            actions.export(config, actor)  # Afterwards, as its folder may lie within --save, which must be unused.
            return RunResult(folder=config.save, metrics=[row], plan=described)
        with stop:
            folder = actions.run_training(config, actor, environment, examiner, described, lambda: stop.requested)
        if outside and outside.given_up and not stop.requested:
            raise SimulatorError(f"the run is complete and saved, but it lost the simulator at {outside.given_up}")
        return RunResult(folder=folder, metrics=read_metrics(folder), plan=described, exit_code=stop.exit_code)


@contextmanager
def _torch_set_up(threads: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    # The weights and moments of idle units decay into denormal numbers, which a CPU multiplies many times slower.
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)
