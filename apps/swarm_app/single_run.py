"""One run: opens and checks what it needs, then trains, evaluates or exports."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing

from gsp_agents import Environment, ExternalSimulator, SimulatorError
from runkit import RunResult, StopSignal, UsageError, check_disk, explaining_out_of_memory, read_metrics
from swarm_app.config import SwarmConfig
from swarm_app.errors import as_usage_errors
from swarm_app.layering import fitted
from swarm_app.user_code import load_callbacks, load_parts

logger = logging.getLogger(__name__)


def run_one(
    config: SwarmConfig, *, owns_process: bool = False, on_sized: Callable[[int, int], None] | None = None
) -> RunResult:
    """With `owns_process`, a second Ctrl-C ends the process.

    A sweep checks the disk for all its runs at once, so it passes `on_sized` to get a checkpoint's size and count.
    """
    # Imported here, as they import torch: --help and a mistyped flag should not wait for it.
    from gsp_agents import Actor, SharedEnvironment, TrainingLoop, cpu_threads
    from swarm_app import exports, modes, plan
    from swarm_app.checkpoint import Checkpoint
    from swarm_app.environments import open_environment, open_evaluator

    with ExitStack() as stack:
        stack.enter_context(cpu_threads(config.threads))
        stack.enter_context(explaining_out_of_memory("Lower --mem-size, --num-worlds or --batch-size."))
        stop = StopSignal(owns_process=owns_process)
        start = None if config.baseline else Checkpoint.to_load(config)
        origin = None
        if config.fine_tune and config.trains and not start:
            origin = Checkpoint.read(config.fine_tune, config.fine_tune_checkpoint)
        plan.check(config, start)
        if earlier := start or origin:
            plan.warn_of_lost_conditions(config, earlier)
        if config.trains:
            config.check_covers_team_sizes("num_worlds", config.num_worlds)
            config.check_covers_team_sizes("num_episodes", config.num_episodes)
            config.destination.check_room(start.step if start else None)
        to_copy = start.to_copy(config) if start and config.trains else []
        parts = load_parts(config)
        if config.trains:
            load_callbacks(config)
        environment: Environment | None = None
        simulator = config.make_simulator()
        if isinstance(simulator, ExternalSimulator) and (config.dry_run or config.export_only):
            spec = simulator.expected_spec(continuous=config.continuous, saved=earlier.spec() if earlier else None)
        else:
            environment = open_environment(config, config.num_worlds if config.trains else 1, lambda: stop.requested)
            spec = stack.enter_context(closing(environment)).spec
            if config.trains and not (hasattr(environment, "state") and hasattr(environment, "restore")):
                raise UsageError(f"simulator: {config.simulator} needs state() and restore(state) for checkpoints.")
        config = fitted(config, spec)
        exports.check_folders(config, len(spec.kinds))
        with as_usage_errors():
            plan.check_memory(config, spec, parts)
            actor = Actor(config, spec, parts)
        exports.check_c_policy(config, actor)
        size_and_count = plan.checkpoint_size_and_count(config, actor, parts)
        disk = {}
        if on_sized:
            on_sized(*size_and_count)
        elif config.trains:
            disk["Disk"] = check_disk(config.destination, *size_and_count)
        if origin:
            origin.load_networks(actor)
        loop = TrainingLoop(actor, environment) if environment and config.trains else None
        if start and config.trains:
            start.resume(actor, loop)
        elif start:
            start.load_policy(actor)
        # Only now, as a fine-tuned run's warm-up comes from its checkpoint.
        described = plan.describe(config, spec, actor.lr_warmup_steps) | disk
        if config.dry_run:
            return RunResult(plan=described)
        if config.export_only:
            exports.export(config, actor)
            return RunResult(folder=config.load, plan=described)

        for title, text in described.items():
            logger.info("%s: %s", title, text)
        assert environment
        evaluator = stack.enter_context(open_evaluator(config, environment, lambda: stop.requested))
        if config.eval_only:
            row = modes.run_evaluation(config, actor, evaluator, start, described)
            exports.export(config, actor)  # Afterwards, as its folder may lie within --save, which must be unused.
            return RunResult(folder=config.save, metrics=[row], plan=described)
        assert loop
        with stop:
            folder = modes.run_training(config, loop, evaluator, described, start, to_copy, lambda: stop.requested)
        if isinstance(environment, SharedEnvironment) and (lost := environment.lost_endpoints) and not stop.requested:
            raise SimulatorError(f"the run is complete and saved, but it lost the simulator at {lost}")
        return RunResult(folder=folder, metrics=read_metrics(folder), plan=described, exit_code=stop.exit_code)
