import asyncio
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import psutil
import pytest

from relax_core import Prompt, Sample
from relax_rollout import RewardConfig, Rewards

# No __main__ guard, on purpose. The reward announces itself, then waits as its argument says.
SCRIPT = """
    import asyncio, ctypes, os, signal, subprocess, sys, time
    from relax_core import Prompt, Sample
    from relax_rollout import RewardConfig, Rewards

    print("started", sorted({"torch", "sympy", "aiohttp"} & set(sys.modules)), flush=True)
    signal.signal(signal.SIGINT, lambda *_: None)
    mode = sys.argv[1]

    def reward(sample):
        child = subprocess.Popen(["sleep", "60"])
        print(os.getpid(), child.pid)
        if mode == "hang":
            ctypes.PyDLL(None).sleep(60)  # Holds the interpreter lock.
        while not os.path.exists(mode):
            time.sleep(0.01)
        return 1

    async def generate():
        return Sample.from_prompt(Prompt(tokens=[1]))

    (sample,) = asyncio.run(Rewards(RewardConfig(), function=reward).score([generate()]))
    print(sample.reward, sample.error)
"""


async def generate(response=""):
    sample = Sample.from_prompt(Prompt(tokens=[1]))
    sample.response = response
    return sample


def score(function, responses, args=None, **settings):
    async def run():
        rewards = Rewards(RewardConfig(**{"reward_workers": 1} | settings), args=args, function=function)
        try:
            return await rewards.score([generate(response) for response in responses])
        finally:
            await rewards.close()

    return asyncio.run(run())


def ends(pid):
    with suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 10
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True


@pytest.fixture
def start_script(tmp_path):
    file = tmp_path / "script.py"
    file.write_text(textwrap.dedent(SCRIPT))
    started = []

    def start(mode):
        script = subprocess.Popen([sys.executable, file, mode], stdout=subprocess.PIPE, text=True, process_group=0)
        started.append(script)
        assert script.stdout.readline() == "started []\n"
        return script, *map(int, script.stdout.readline().split())

    yield start
    for script in started:
        with script:
            script.kill()


def test_workers_survive_whatever_a_reward_does(capfd):
    def reward(sample):
        print("noise")
        match sample.response:
            case "raise":
                json.loads("{")
            case "exit":
                sys.exit(2)
            case "die":
                os._exit(3)
            case "hang":
                time.sleep(60)
            case "none":
                return None
        return 1

    samples = score(reward, ["raise", "exit", "die", "hang", "hang", "none", "fine"], reward_timeout=0.3)
    kinds = ["JSONDecodeError", "SystemExit", "crash", "timeout", "timeout", "invalid"]
    assert [sample.error.partition(": ")[0] for sample in samples[:-1]] == kinds
    assert [sample.reward for sample in samples] == [None] * 6 + [1]
    assert samples[0].error.endswith(f"({__file__}:{reward.__code__.co_firstlineno + 4})")
    assert "exit code 3" in samples[2].error
    assert capfd.readouterr().out.count("noise") == 7


def test_workers_load_a_file_outside_the_time_limit(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "import time\ntime.sleep(0.4)\n"
        "def reward(args, samples, **kwargs):\n"
        "    return [{'score': args['scale'] * len(sample.response)} for sample in samples]\n"
    )
    settings = {"custom_rm_path": f"{file}:reward", "group_rm": True, "reward_timeout": 0.3}
    assert [sample.reward for sample in score(None, ["a", "abc"], args={"scale": 2}, **settings)] == [2, 6]


def test_workers_run_a_lambda_that_hides_an_async_function():
    bonus = 5
    assert score(lambda sample: asyncio.sleep(0, bonus + len(sample.response)), ["ab"])[0].reward == 7


def test_workers_have_no_torch_and_no_socket():
    def reward(sample):
        assert "torch" not in sys.modules
        assert psutil.Process().net_connections("inet") == []
        return 1

    (sample,) = score(reward, [""])
    assert (sample.reward, sample.error) == (1, None)


def test_workers_start_as_needed_and_end_on_close():
    before = set(psutil.Process().children())

    async def run():
        rewards = Rewards(RewardConfig(reward_workers=2), function=lambda sample: time.sleep(0.05) or os.getpid())
        assert set(psutil.Process().children()) <= before
        one_by_one = [(await rewards.score([generate()]))[0] for _ in range(3)]
        together = await rewards.score([generate() for _ in range(6)])
        await rewards.close()
        assert len({sample.reward for sample in one_by_one}) == 1
        assert len({sample.reward for sample in together}) == 2

    asyncio.run(run())
    assert set(psutil.Process().children()) <= before


def test_workers_drop_a_hung_call_that_was_cancelled(tmp_path, monkeypatch):
    monkeypatch.setattr("relax_rollout.rewards.pool._GRACE_SECONDS", 0.05)
    marker = tmp_path / "calls"

    def reward(sample):
        with marker.open("a") as file:
            file.write(sample.response)
        time.sleep(600 * len(sample.response))
        return 1

    async def run():
        rewards = Rewards(RewardConfig(reward_workers=1, reward_timeout=600), function=reward)
        try:
            async with asyncio.timeout(30):
                surplus = asyncio.create_task(rewards.score([generate("a"), generate("b")]))
                while not marker.exists():
                    await asyncio.sleep(0.01)
                surplus.cancel()
                return await rewards.score([generate()])
        finally:
            await rewards.close()

    assert asyncio.run(run())[0].reward == 1
    assert marker.read_text() == "a"


def test_workers_die_with_a_killed_parent(start_script):
    script, worker, its_child = start_script("hang")
    script.kill()
    assert ends(worker)
    assert ends(its_child)


def test_workers_ignore_ctrl_c_and_do_not_rerun_the_script(start_script, tmp_path):
    go = tmp_path / "go"
    script, worker, _ = start_script(str(go))
    os.killpg(script.pid, signal.SIGINT)
    os.kill(worker, signal.SIGINT)
    go.touch()
    assert script.stdout.read() == "1.0 None\n"
    assert script.wait(10) == 0
    assert ends(worker)
