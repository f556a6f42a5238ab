from pathlib import Path

from runkit import secrets

KEY = "key-5d20c4"
PARTS = f"""
def reward(observation, action, step, api_key, scale):
    assert api_key == {KEY!r}
    return step.reward * scale

def message(observations, api_key):
    assert api_key == {KEY!r}
    return observations[..., 0]
"""


def test_sweep_gives_its_runs_and_tests_a_secret_and_keeps_it_nowhere(cli, quick, monkeypatch, warm_python):
    Path("parts.py").write_text(PARTS)
    arm = f"{{reward: {{api_key: {KEY}, scale: 2}}, message: {{api_key: {KEY}}}}}"
    Path("sweep.yaml").write_text(
        "gsp: true\ncustom_reward: parts.py:reward\ncustom_message: parts.py:message\n"
        f"grid: {{custom_arguments: [{arm}]}}\ntests: {{crowded: {{num_obstacles: 1}}}}\n"
    )
    first = cli("--config", "sweep.yaml", *quick, "--num-steps", 100, "--save", "sweep")
    assert first[0] == 0, first

    monkeypatch.setattr(secrets, "_secrets", set())
    code, _, log = cli("--load", "sweep")
    names = [f"GRID_CUSTOM_ARGUMENTS_0_{part}_API_KEY" for part in ("REWARD", "MESSAGE")]
    assert (code, " and ".join(names) in log) == (2, True), log
    for name in names:
        monkeypatch.setenv(name, KEY)
    resumed = cli("--load", "sweep")
    assert (resumed[0], "0 of 1 runs to do" in resumed[2]) == (0, True), resumed

    assert KEY not in str([first, resumed])
    paths = list(Path("sweep").rglob("*"))
    assert not [path for path in paths if KEY in str(path) or (path.is_file() and KEY.encode() in path.read_bytes())]
