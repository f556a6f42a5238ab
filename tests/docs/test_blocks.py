"""Each page's Python and trainer commands, in order, with small models in place of the hub's and for a step or two.

A command that needs Ray or an outside server has its settings checked and is not run: other tests start those.
"""

import sys
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import pytest

import relax_app.api
import relax_app.cli
import swarm_app.api
import swarm_app.cli
from docs.pages import PAGES, ROOT, blocks, commands, files_made_by, name_of
from end_to_end.jobs import write_rows
from gsp_agents.simulators.registry import _SIMULATORS
from relax_backends import TRAIN_BACKENDS
from relax_backends.families.registry import FAMILIES
from relax_core import ROLES
from relax_rollout.data import tasks
from runkit import RunResult
from tiny_multimodal import save_tiny_multimodal
from tiny_quantised import save_quantised

APPS = {"llm": relax_app, "swarm": swarm_app}
HUB_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", "MODEL")
# What pages ask their reader to bring.
READERS_FILES = {
    "job.yaml": (ROOT / "recipes/arithmetic-async.yaml").read_text(),
    "cart_pole_config.yml": "LEARNING_SCHEME: DQN\nN_GAMES: 3\nINPUT_SIZE: 4\nOUTPUT_SIZE: 2\n",
    "exp_config.yml": "LEARNING_SCHEME: DQN\nNUM_ROBOTS: 4\n",
}


def one_run_of_a_sweep(config):
    return {"seeds": config.seeds[-1:], "grid": {}} if config.is_sweep else {}


def small_llm(config):
    updates = config.updates_per_step
    size = 1 if config.is_offline else 2
    sizes = {"rollout_batch_size": updates, "n_samples_per_prompt": size, "global_batch_size": size}
    sizes |= {"eval_max_prompts": 2}
    lengths = {"rollout_max_response_len": 4, "eval_max_response_len": 4, "rollout_max_context_len": None}
    lengths = {} if config.is_offline and not config.rm_type else lengths
    steps = {"num_rollout": min(config.num_rollout or 2, 2), "num_epoch": None}
    return sizes | lengths | steps | one_run_of_a_sweep(config)


def small_swarm(config):
    run = {"num_steps": 48, "num_episodes": None, "warmup": 16, "batch_size": 4, "mem_size": 500, "eval_episodes": 3}
    if config.is_external:
        return {}
    tests = {name: changes | {"eval_episodes": 2} for name, changes in config.tests.items()}
    sweep = one_run_of_a_sweep(config) | {"tests": tests}
    return run | sweep | {"num_worlds": 3} | ({"max_ticks": 60} if config.simulator == "builtin" else {})


@pytest.fixture(autouse=True)
def own_registries():
    """A role that a page registers would otherwise join every later run in this process."""
    with patch.dict(ROLES), patch.dict(TRAIN_BACKENDS), patch.dict(FAMILIES), patch.dict(_SIMULATORS):
        yield


@pytest.fixture
def short_tasks(monkeypatch):
    """Tokenising a built-in task's thousands of training prompts would take longer than the run itself."""
    for name, problems in tasks._TASKS.items():
        monkeypatch.setitem(tasks._TASKS, name, list(islice(problems(), tasks._HELD_OUT + 16)).copy)


@pytest.fixture
def checkout(tmp_path, monkeypatch, tiny_model, short_tasks, warm_python):
    """A reader's working directory. It gives the run folders of the commands that were only checked."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("GRADER_KEY", "a-readers-key")
    for folder in ("recipes", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    Path("HuggingFaceTB").mkdir()
    for name in HUB_MODELS:
        Path(name).symlink_to(tiny_model())
    quantised, _ = save_quantised(tiny_model("gpt_oss"), Path("openai"), "mxfp4")
    quantised.rename("openai/gpt-oss-20b")
    for name, text in READERS_FILES.items():
        Path(name).write_text(text)
    for name in ("train.jsonl", "test.jsonl"):
        write_rows(name, [dict.fromkeys(("input", "question", "label", "answer"), str(n)) for n in range(4)])
    for name in ("chats.jsonl", "chats-test.jsonl"):
        write_rows(name, [{"messages": [{"role": role, "content": name} for role in ("user", "assistant")]}])

    unmade = set()

    def shrink(app, changes, is_only_checked):
        run = app.api.run

        def shrunk(config, *arguments, **options):
            if "SmolVLM" in (name := getattr(config, "hf_checkpoint", "")):
                save_tiny_multimodal(Path(name), "smolvlm")
            return run(config.model_copy(update=changes(config)), *arguments, **options)

        def as_command(config, **_):
            if not is_only_checked(config):
                return shrunk(config)
            unmade.add(str(config.save))
            return RunResult()

        monkeypatch.setattr(app.api, "run", shrunk)
        monkeypatch.setattr(app.cli, "run", as_command)

    shrink(relax_app, small_llm, lambda config: config.resource or config.openenv_url or config.verifiers_env)
    shrink(swarm_app, small_swarm, lambda config: config.is_external or config.ray_address)
    monkeypatch.setattr(relax_app.cli, "relaunch_for_megatron", lambda *_: None)
    return unmade


def is_runnable(page):
    return any(language == "python" or (language == "sh" and commands(text)) for language, text in blocks(page))


@pytest.mark.parametrize("page", list(filter(is_runnable, PAGES)), ids=name_of)
def test_blocks_run(page, checkout, capsys):
    namespace, unmade = {"__name__": "__main__"}, checkout
    for name, content in (file for block in blocks(page) for file in files_made_by(*block)):
        Path(name).write_text(content)
    for language, text in blocks(page):
        if language == "python":
            exec(compile(text, name_of(page), "exec"), namespace)
        for app, arguments in commands(text) if language == "sh" else ():
            if unmade.isdisjoint(arguments):
                assert APPS[app].cli.main(arguments) == 0, f"{arguments}\n{capsys.readouterr().err}"
