"""Opens the run's simulator, for training and for evaluation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from gsp_agents import Environment, Evaluator, OpenOptions, SharedEnvironment
from swarm_app.config import SwarmConfig
from swarm_app.errors import as_usage_errors
from swarm_app.layering import fitted
from swarm_app.user_code import named_callable

_EPISODES_DRAWN = 6


def open_environment(
    config: SwarmConfig, worlds: int, should_stop: Callable[[], bool] = lambda: False, *, traced: int = 0
) -> Environment:
    options = OpenOptions(
        worlds=worlds,
        continuous=config.continuous,
        flat_actions=config.flat_actions,
        joint_state=config.scheme.is_centralised,
        traced=traced,
        # A resumed run draws a fresh seed, so that it does not repeat the starts that it has trained on.
        seed=config.eval_seed if config.eval_only else None if config.load else config.seed,
        held_out=config.eval_only,
        should_stop=should_stop,
        settings_for=lambda spec: fitted(config, spec).make_simulator(),
        load_code=partial(named_callable, "simulator"),
    )
    with as_usage_errors():
        return config.make_simulator().open(options)


@contextmanager
def open_evaluator(
    config: SwarmConfig, training: Environment, should_stop: Callable[[], bool] = lambda: False
) -> Iterator[Evaluator]:
    """It shares an external simulator's environment with training. Otherwise it gets a world for each episode."""
    with ExitStack() as stack:
        environment, episodes = training, config.episodes_evaluated
        if not isinstance(training, SharedEnvironment):
            environment = stack.enter_context(closing(open_environment(config, episodes, traced=_EPISODES_DRAWN)))
        yield Evaluator(
            config.make_simulator(),
            environment,
            episodes=episodes,
            seed=config.eval_seed,
            ablations=config.eval_ablations,
            should_stop=should_stop,
        )
