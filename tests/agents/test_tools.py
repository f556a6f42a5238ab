import asyncio
import os
from pathlib import Path

import psutil
import pytest

from agent_runs import TEMPLATES, Harness, hermes_call
from relax_core import InputError, Status
from relax_rollout import AgentConfig
from relax_rollout.agents.calculator import calculator
from relax_rollout.agents.tool_parsers import built_in
from relax_rollout.agents.toolbox import Toolbox

CALCULATOR = ["builtin:calculator"]
CALL = hermes_call("calculator", expression="3+4")
TOOLS = '''
    import asyncio, os, subprocess, sys

    def act(what: str, times: int = 1) -> dict:
        """Do something.

        Args:
            what: The deed.
            times: How often.
        """
        if what == "hang":
            open(f"{subprocess.Popen(['sleep', '600']).pid}.pid", "w").close()
            open(f"{os.getpid()}.pid", "w").close()
            5**5**5**5  # No thread could interrupt this.
        if what == "crash":
            os._exit(3)
        return {"done": {"add": 1}[what] + times}

    async def wait(what: str) -> str:
        """Do something slowly.

        Args:
            what: The deed.
        """
        if what == "exit":
            sys.exit("bye")
        await asyncio.sleep(float(what))
        return "rested"

    def bare(what):
        pass
'''


def tool_outputs(result):
    return [turn["content"] for sample in result.samples for turn in sample.turns if turn["role"] == "tool"]


def test_tools_schemas_come_from_signatures_and_docstrings(user_file):
    [schema] = Toolbox(AgentConfig(agent_tools=[user_file(TOOLS) + ":act"])).schemas

    properties = {
        "what": {"type": "string", "description": "The deed."},
        "times": {"type": "integer", "description": "How often."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["what"]}
    assert schema["function"] == {"name": "act", "description": "Do something.", "parameters": parameters}


def test_tools_that_block_crash_or_raise_cost_only_their_call(user_file):
    actions = ["hang", "hang", "crash", "raise", "add"]
    harness = Harness(
        agent_tools=[user_file(TOOLS) + ":act"], tool_workers=1, tool_timeout=0.4, n_samples_per_prompt=5
    )
    result = harness.run(lambda who, turn: "7" if turn else hermes_call("act", what=actions[who], times="2"))

    assert tool_outputs(result) == [
        *["Error: act took more than 0.4 s"] * 2,
        "Error: the worker running act ended with exit code 3",
        "Error: KeyError: 'raise'",
        '{"done": 3}',
    ]
    assert [result.metrics[f"rollout/{name}"] for name in ("tool_errors", "tool_calls", "reward")] == [4, 1, 1]
    pids = [int(file.stem) for file in Path().glob("*.pid")]
    assert pids
    assert os.getpid() not in pids
    assert not [p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]


def test_tools_mistakes_are_told_to_the_model(user_file):
    calls = [
        hermes_call("wait", what="600"),
        hermes_call("wait", what="exit"),
        hermes_call("wait", how="0"),
        hermes_call("wiat", what="0"),
        "<tool_call>{'name'}</tool_call>",
        hermes_call("wait", what="0") + hermes_call("calculator", expression=7),
    ]
    result = Harness(agent_tools=[user_file(TOOLS) + ":wait", *CALCULATOR], tool_timeout=0.2).run([*calls, "7"])

    told = ["took more than 0.2 s", "SystemExit: bye", "what: Missing", "Did you mean 'wait'?", "not valid JSON"]
    for output, expected in zip(tool_outputs(result), [*told, "rested", "7"], strict=True):
        assert expected in output
    assert [result.metrics[f"rollout/{name}"] for name in ("tool_errors", "tool_calls", "turns")] == [5, 7, 7]
    assert len(result.samples) == 1
    result.assert_trains_what_was_sampled()


@pytest.mark.parametrize(
    ("limit", "lengths"),
    [
        ({"max_turns": 3}, [len(CALL) + 1] * 3),
        ({"rollout_max_response_len": len(CALL) + 6}, [len(CALL) + 1, 5]),
        ({"rollout_max_response_len": len(CALL) + 1}, [len(CALL) + 1]),
    ],
)
def test_tools_limits_truncate_and_the_episode_is_scored(limit, lengths):
    result = Harness(agent_tools=CALCULATOR, **limit).run(lambda *_: CALL)

    assert list(map(len, result.replies)) == lengths
    assert [(sample.status, sample.reward) for sample in result.samples] == [(Status.TRUNCATED, 0)]


@pytest.mark.parametrize(("room", "turns"), [(len(CALL) + 5, 1), (len(CALL) + 80, 2)])
def test_tools_results_count_against_the_context(room, turns):
    limit = len(Harness(agent_tools=CALCULATOR).data.train.draw(0).tokens) + room
    result = Harness(agent_tools=CALCULATOR, rollout_max_context_len=limit).run(lambda *_: CALL)

    [sample] = result.samples
    assert (sample.status, len(result.replies)) == (Status.TRUNCATED, turns)
    assert len(sample.tokens) <= limit
    assert sample.loss_mask[-1]


def test_tools_take_the_recipes_short_syntax():
    recipes = Path(__file__).parents[2] / "recipes"
    template = (recipes / "calculator.jinja").read_text().replace("<|im_end|>", "<|end|>")
    harness = Harness(template, agent_tools=CALCULATOR, tool_call_parser=f"{recipes}/calculator_calls.py:parse")
    result = harness.run(["calculator((1 + 2) * 2 + 1)", "7"])

    assert tool_outputs(result) == ["7"]
    assert len(result.samples) == 1


def test_tools_are_used_in_evaluation():
    result = Harness(agent_tools=CALCULATOR).run([CALL, "7"], evaluate=True)

    assert (result.metrics["eval/heldout"], result.metrics["eval/heldout/tool_calls"]) == (1, 1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"template": "{{ messages[-1].content }}"}, "Tools cannot be used: the chat template drops message 1"),
        ({"tool_call_parser": "llama3"}, "llama3 cannot read.*Set --tool-call-parser to hermes"),
        ({"prompt_data": "builtin:empty"}, "agent_tools needs questions"),
        ({"template": TEMPLATES["chatml"].replace("tool_call>", "invoke>")}, "Set --tool-call-parser"),
        ({"tool_call_parser": "hermez"}, "Did you mean 'hermes'"),
        ({"tool_call_parser": "mine.py:bare"}, "returned None, not"),
        ({"agent_tools": ["mine.py:bare"]}, r"bare \(.*mine.py:\d+\) needs a type hint"),
        ({"agent_tools": ["builtin:calc"]}, "Did you mean 'builtin:calculator'"),
        ({"agent_tools": CALCULATOR * 2}, "two functions called 'calculator'"),
        ({"rollout_max_context_len": 5000}, "more than the model's context"),
    ],
)
def test_tools_mistakes_in_the_set_up_are_refused(user_file, settings, cause):
    user_file(TOOLS)
    with pytest.raises(InputError, match=cause):
        Harness(**{"agent_tools": CALCULATOR} | settings)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"agent_tools": CALCULATOR, "agent_command": "a"}, "Set one of them"),
        ({"max_turns": 3}, "max_turns has no effect"),
        ({"agent_env": "a.b", "tool_timeout": 3}, "tool_timeout has no effect without agent_tools"),
        ({"agent_command": "a 'b"}, "no closing quotation"),
    ],
)
def test_config_refuses_what_would_be_dropped(settings, cause):
    with pytest.raises(ValueError, match=cause):
        AgentConfig(**settings)


def test_calls_in_thinking_and_plain_json_answers_are_not_calls():
    assert built_in("hermes")(text := f"<think>{CALL}</think>No need.") == (text, "", ())
    assert built_in("llama3")(text := '{"name": "Ada", "age": 36}') == (text, "", ())


@pytest.mark.parametrize(
    "body", ["[]", '{"name": 3}', '{"name": "a", "arguments": [1]}', '{"name": "\\ud800"}', "[" * 9999]
)
def test_calls_that_cannot_be_read_raise_value_error(body):
    with pytest.raises(ValueError, match="call"):
        built_in("hermes")(f"<tool_call>{body}</tool_call>")


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("123456 + 654321", "777777"),
        ("0.1 + 0.2", "0.3"),
        ("-(2 + 3) * 4 ** 2", "-80"),
        ("2 / 3", "0.666666666666667"),
    ],
)
def test_calculator_is_exact(expression, value):
    assert asyncio.run(calculator(expression)) == value


@pytest.mark.parametrize(
    "expression", ["open('made', 'w')", "9**9**9", "1/0", "2 ** 0.5", "1 +", "()", "...", "2(3)", "1+" * 200 + "1", ""]
)
def test_calculator_refuses_all_but_small_arithmetic(expression):
    with pytest.raises(ValueError, match=r"allowed|large|zero|whole|arithmetic|longer"):
        asyncio.run(calculator(expression))
    assert not Path("made").exists()
