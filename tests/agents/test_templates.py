"""Agents under published chat templates, and with no prompt file."""

import pytest

from agent_runs import Harness, hermes_call
from published_templates import NAMES, published, source, tokenizer_for
from relax_core import InputError
from relax_core.errors import RewardError
from relax_rollout.agents.openai_format import ChatRequest
from relax_rollout.data.rendering import ChatRenderer

CALCULATOR = ["builtin:calculator"]
CALL = hermes_call("calculator", expression="1111*3")
ENVIRONMENTS = """
    class Dice:
        def reset(self, seed=None):
            return f"Seed {seed}.", {"sides": 6}

        def step(self, text):
            return None, True, {"reward": 3}

    class Mute(Dice):
        def reset(self):
            pass

    class Chatty(Dice):
        def reset(self):
            call = {"type": "function", "function": {"name": "peek", "arguments": '{"under": "the rug"}'}}
            return [
                {"role": "developer", "content": "Mind the cat"},
                {"role": "user", "content": [{"type": "text", "text": "Find the key"}]},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "content": "Only dust"},
            ]
"""
TOOLS = '''
    async def typo(n: int) -> int:
        """Count.

        Args:
            n: A number.
        """
        return nn

    async def fussy(n: int) -> int:
        """Count.

        Args:
            n: A number.
        """
        if mode == "down":
            raise ConnectionError("no database")
        if mode == "rejects":
            raise ValueError("not that one")
        return eval("unknown_%d" % n) if mode == "evaluates" else {}[n]
'''


def last_input(harness, result):
    return harness.tokenizer.decode(result.inputs[-1])


@pytest.mark.parametrize(
    ("name", "arguments", "call"),
    [
        ("qwen3", {"enable_thinking": False}, CALL),
        ("qwen3", {}, f"<think>\nHm.\n</think>\n\n{CALL}"),
        ("qwen3_thinking_2507", {}, f"Hm.\n</think>\n\n{CALL}"),
        ("qwen2_5", {}, CALL),
        ("llama3_2", {}, '{"name": "calculator", "parameters": {"expression": "1111*3"}}'),
        ("smollm2", {}, CALL),
        ("gemma", {}, CALL),
        ("phi3", {}, CALL),
    ],
)
def test_tools_work_under_published_templates(name, arguments, call):
    harness = Harness(published(name), agent_tools=CALCULATOR, apply_chat_template_kwargs=arguments)
    result = harness.run([call, "7"])

    assert [last_input(harness, result).count(text) for text in ("1111*3", "3333")] == [1, 1]
    assert [result.metrics[f"rollout/{name}"] for name in ("tool_calls", "tool_errors", "reward")] == [1, 0, 1]
    # With thinking off, Qwen3's template drops its empty thought from earlier turns.
    assert len(result.samples) == 1 + bool(arguments)
    result.assert_trains_what_was_sampled()


@pytest.mark.parametrize("parser", ["auto", "hermes", "llama3"])
@pytest.mark.parametrize("name", ["deepseekv4_1_flash", "inkling", "muse_spark"])
def test_tools_are_refused_if_the_parser_cannot_read_the_templates_own_call(name, parser):
    with pytest.raises(InputError, match=r"read a tool call as the chat template writes it.*probe_word.*of your own"):
        Harness(published(name), agent_tools=CALCULATOR, tool_call_parser=parser)


@pytest.mark.parametrize("parser", ["hermes", "llama3"])
@pytest.mark.parametrize(
    ("name", "fix"),
    [("qwen3_coder", "qwen3_coder"), ("glm4moe", "glm45"), ("gptoss", "gpt-oss"), ("deepseekv3", "deepseekv3")],
)
def test_tools_are_refused_with_another_familys_parser(name, fix, parser):
    with pytest.raises(InputError, match=rf"{parser} cannot read a tool call.*probe_word.*parser to {fix}\."):
        Harness(published(name), agent_tools=CALCULATOR, tool_call_parser=parser)


def test_tools_take_a_parser_of_ones_own_that_reads_the_templates_call(user_file):
    parser = user_file(r"""
        import re

        def parse(text):
            names = re.findall("<function=(.*?)>", text)
            arguments = dict(re.findall(r"<parameter=(.*?)>\n(.*?)\n", text))
            return text.partition("<tool_call>")[0], [{"name": name, "arguments": arguments} for name in names]
    """)
    harness = Harness(published("qwen3_coder"), agent_tools=CALCULATOR, tool_call_parser=f"{parser}:parse")
    call = (
        "<tool_call>\n<function=calculator>\n<parameter=expression>\n1111*3\n</parameter>\n</function>\n</tool_call>"
    )

    assert "3333" in last_input(harness, harness.run([call, "7"]))


def test_tools_work_where_the_end_of_turn_is_no_token():
    harness = Harness(tokenizer_for(source("qwen2_5"), with_markers=False), agent_tools=CALCULATOR)
    result = harness.run([CALL, "7"])

    assert last_input(harness, result).count("</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\n3333") == 1
    result.assert_trains_what_was_sampled()


def test_tools_with_a_bug_fail_the_episode(user_file):
    result = Harness(agent_tools=[user_file(TOOLS) + ":typo"], n_samples_per_prompt=2).run(
        lambda who, turn: "7" if who or turn else hermes_call("typo", n=1)
    )

    [error] = {sample.error for sample in result.samples} - {None}
    assert error.startswith("tool: typo has a bug. NameError")
    assert "mine.py:8" in error


@pytest.mark.parametrize(("mode", "failures"), [("down", 3), ("rejects", 0), ("evaluates", 0), ("looks up", 0)])
def test_tools_that_never_work_fail_their_episodes(user_file, mode, failures):
    harness = Harness(agent_tools=[user_file(f"{TOOLS}\n    mode = {mode!r}") + ":fussy"], n_samples_per_prompt=10)
    result = harness.run(lambda who, turn: "7" if turn else hermes_call("fussy", n=who))

    assert sum("never worked" in (sample.error or "") for sample in result.samples) == failures


@pytest.mark.parametrize("system_prompt", [None, "Roll."])
def test_environment_needs_no_prompt(user_file, system_prompt):
    settings = {"prompt_data": "builtin:empty", "rollout_batch_size": 2, "n_samples_per_prompt": 2}
    harness = Harness(agent_env=user_file(ENVIRONMENTS) + ":Dice", system_prompt=system_prompt, **settings)
    result = harness.run(["4"])

    opening = "<|start|>system\nRoll.<|end|>\n" if system_prompt else ""
    for sample in result.samples:
        asked = f"{opening}<|start|>user\nSeed {sample.metadata['seed']}.<|end|>\n<|start|>assistant\n"
        assert harness.tokenizer.decode(sample.tokens) == f"{asked}4<|end|>"
        assert sample.reward == 3
    assert len({(sample.group_id, sample.metadata["seed"]) for sample in result.samples}) == 2
    assert len({sample.metadata["seed"] for sample in result.samples}) == 2


def test_environment_with_no_prompt_must_speak_first(user_file):
    harness = Harness(
        agent_env=user_file(ENVIRONMENTS) + ":Mute", prompt_data="builtin:empty", max_reward_error_share=0
    )
    with pytest.raises(RewardError, match=r"reset\(\) gave no observation, and there is no prompt"):
        harness.run(["4"])


@pytest.mark.parametrize("name", ["qwen3", "gemma", "llama3_1", "deepseekv3"])
def test_environment_messages_reach_the_model_whole(user_file, name):
    harness = Harness(published(name), agent_env=user_file(ENVIRONMENTS) + ":Chatty")
    text = last_input(harness, harness.run(["4"]))

    for said in ("Hi.", "Mind the cat", "Find the key", '{"under": "the rug"}', "Only dust"):
        assert text.count(said) == 1
    assert "None" not in text
    assert '"type": "text"' not in text


@pytest.mark.parametrize("arguments", ['{"under": "the rug"}', "", "[the rug", '"the rug"'])
def test_endpoint_messages_reach_the_model_whatever_their_arguments(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "peek", "arguments": arguments}}
    sent = [
        {"role": "developer", "content": "Mind the cat"},
        {"role": "user", "content": "Find the key"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "Only dust"}]},
    ]
    messages = [message.for_template() for message in ChatRequest(messages=sent).messages]
    for name in NAMES[::4] or ["qwen3"]:  # Without TRL there are no names, and `published` skips the test.
        text = ChatRenderer(published(name))(messages)
        words = ["Mind the cat", "Find the key", "peek", "Only dust", *(["the rug"] if arguments else [])]
        assert [word for word in words if word not in text] == [], name


def test_endpoint_refuses_tools_in_the_form_that_it_would_drop():
    with pytest.raises(ValueError, match="functions"):
        ChatRequest(messages=[{"role": "user", "content": "Hi."}], functions=[{"name": "peek"}])
