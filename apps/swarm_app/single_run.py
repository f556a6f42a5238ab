"""One run: what it needs is opened and checked, then it trains, evaluates or exports."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from runkit import RunResult, StopSignal, explaining_out_of_memory, read_metrics
from swarm_app.config import SwarmConfig
from swarm_app.custom import load_callbacks, load_parts
from swarm_app.layering import fitted

logger = logging.getLogger(__name__)


def run_one(
    config: SwarmConfig, *, owns_process: bool = False, on_sized: Callable[[int, int], None] | None = None
) -> RunResult:
    """With `owns_process`, a second Ctrl-C ends the process.

    A sweep checks the disk for all its runs at once, so its `on_sized` is told a checkpoint's bytes and their number.
    """
    # Imported here, as they bring in torch: --help and a mistyped flag should not wait for it.
    from gsp_agents import Actor, Environment
    from swarm_app import actions, plan
    from swarm_app.environments import connect, expected_spec, open_environment
    from swarm_app.examiner import Examiner
    from swarm_app.lending import SharedWorlds
    from swarm_app.outside import OutsideWorlds, SimulatorError
    from swarm_app.saved_run import refusals_as_mistakes

    with ExitStack() as stack:
        stack.enter_context(torch_set_up(config.threads))
        stack.enter_context(explaining_out_of_memory("Lower --mem-size, --num-worlds or --batch-size."))
        stop = StopSignal(owns_process=owns_process)
        start = actions.starting_point(config)
        origin = actions.fine_tuned(config, start)
        plan.check(config, start)
        carried = actions.check_folders(config, start)
        parts = load_parts(config)
        if config.trains:
            load_callbacks(config)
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
        config = fitted(config, spec)
        described = plan.describe(config, spec)
        with refusals_as_mistakes():
            plan.check_memory(config, spec, parts)
            actor = Actor(config, spec, parts)
        if on_sized:
            on_sized(plan.checkpoint_bytes(config, actor, parts), plan.checkpoint_count(config))
        else:
            described |= plan.disk(config, actor, parts)
        if origin:
            actions.take_networks(actor, origin)
        if start and not config.trains:
            actions.take_policy(actor, start)
        loop = actions.restored_loop(actor, environment, start) if config.trains else None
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
        assert loop
        with stop:
            folder = actions.run_training(
                config, loop, environment, examiner, described, start, carried, lambda: stop.requested
            )
        if outside and outside.given_up and not stop.requested:
            raise SimulatorError(f"the run is complete and saved, but it lost the simulator at {outside.given_up}")
        return RunResult(folder=folder, metrics=read_metrics(folder), plan=described, exit_code=stop.exit_code)


@contextmanager
def torch_set_up(threads: int) -> Iterator[None]:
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
