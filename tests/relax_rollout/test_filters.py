import pytest

from relax_core import Prompt, Sample
from relax_core.errors import InputError, RunError
from relax_rollout.filters import FilterConfig, build_filter


def group(*rewards):
    samples = [Sample.from_prompt(Prompt(tokens=[1])) for _ in rewards]
    for sample, reward in zip(samples, rewards, strict=True):
        sample.reward = reward
    return samples


@pytest.fixture
def custom(tmp_path):
    def build(source, args=None, **settings):
        file = tmp_path / "mine.py"
        file.write_text(f"import numpy, types\n{source}\n")
        return build_filter(FilterConfig(dynamic_sampling_filter_path=f"{file}:keep", **settings), args=args)

    return build


def test_filters_are_off_by_default():
    assert build_filter(FilterConfig()) is None


@pytest.mark.parametrize(
    ("rewards", "dropped"),
    [([0.1] * 3, True), ([1], True), ([], True), ([0, 1e-6], True), ([0, 2e-6], False), ([1, 1, 0], False)],
)
def test_filters_drop_groups_without_variance(rewards, dropped):
    reason = build_filter(FilterConfig(dynamic_sampling=True))(group(*rewards))
    assert reason == ("no_reward_variance" if dropped else None)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def keep(args, samples, **kwargs): return samples[0].reward > args", "custom_filter"),
        ("def keep(samples): return numpy.mean([s.reward for s in samples]) > 0.5", "custom_filter"),
        ("def keep(samples): return types.SimpleNamespace(keep=samples[0].reward > 0, reason='hard')", "hard"),
    ],
)
def test_filters_call_the_users_function(custom, source, reason):
    drop = custom(source, args=0.5)
    assert [drop(group(1, 1)), drop(group(0, 0))] == [None, reason]


def test_filters_combine(custom):
    drop = custom("def keep(samples): return len(samples) > 2", dynamic_sampling=True)
    assert [drop(group(1, 1)), drop(group(0, 1)), drop(group(0, 1, 1))] == [
        "no_reward_variance",
        "custom_filter",
        None,
    ]


@pytest.mark.parametrize(
    ("body", "message"), [("1 / 0", r"raised ZeroDivisionError.*mine\.py:2"), ("pass", "returned None")]
)
def test_filters_stop_the_run_when_the_users_fails(custom, body, message):
    with pytest.raises(RunError, match=rf"mine\.py:keep {message}"):
        custom(f"def keep(samples): {body}")(group(1))


@pytest.mark.parametrize("source", ["async def keep(samples): ...", "def keep(): ...", "def kept(samples): ..."])
def test_filters_refuse_a_function_they_cannot_call(custom, source):
    with pytest.raises(InputError, match="keep"):
        custom(source)
