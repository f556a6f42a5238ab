"""Tokens in, tokens out, over several turns."""

import pytest

from agent_runs import BOS, END, OTHER_END, Harness, hermes_call

CALCULATOR = ["builtin:calculator"]
ASKS_TWICE = """
    class Env:
        def reset(self):
            self.left = ["And?", "So?"]

        def step(self, text):
            return (self.left.pop(0), False, {}) if self.left else (None, True, {})
"""
CALL = hermes_call("calculator", expression="3+4")


@pytest.fixture
def env(user_file):
    return user_file(ASKS_TWICE) + ":Env"


def extends(result, turn):
    before = result.inputs[turn - 1] + result.replies[turn - 1]
    return result.inputs[turn][: len(before)] == before


@pytest.mark.parametrize("template", ["chatml", "llama3", "strips_thinking"])
def test_tokens_are_never_encoded_again(env, template):
    harness = Harness(template, agent_env=env)
    result = harness.run([["he", "llo", END]] * 3)

    he, llo, hello = harness.tokenizer.convert_tokens_to_ids(["he", "llo", "hello"])
    assert harness.tokenizer.encode("hello", add_special_tokens=False) == [hello]
    assert result.inputs[1][: len(result.inputs[0]) + 2] == [*result.inputs[0], he, llo]
    [sample] = result.samples
    assert hello not in sample.tokens
    result.assert_trains_what_was_sampled()


@pytest.mark.parametrize("template", ["chatml", "llama3"])
@pytest.mark.parametrize("ending", ["end token", "stop string"])
def test_tokens_decode_to_the_templates_own_rendering(env, template, ending):
    harness = Harness(template, agent_env=env, rollout_stop=["!"] if ending == "stop string" else [])
    result = harness.run(["One!", "Two!", "Three!"])

    said = ["Hi.", "One!", "And?", "Two!", "So?"]
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(said)]
    decoded = harness.tokenizer.decode(result.inputs[2])
    assert decoded == harness.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert decoded.count(BOS) == (template == "llama3")
    [sample] = result.samples
    assert sample.turns == [*messages[1:], {"role": "assistant", "content": "Three!"}]
    result.assert_trains_what_was_sampled()


def test_tokens_survive_a_template_that_trims_and_another_end_token(env):
    harness = Harness("llama3", agent_env=env)
    result = harness.run([[" ", "a", "\n", OTHER_END], "", "c"])

    assert len(result.samples) == 1
    assert f" a\n{OTHER_END}<|start|>user" in harness.tokenizer.decode(result.inputs[2])
    result.assert_trains_what_was_sampled()


def test_tokens_keep_the_templates_end_after_a_stop_token_that_is_text(env):
    harness = Harness(agent_env=env, stop_tokens=["!"])
    result = harness.run([["a", "!"]] * 3)

    assert len(result.samples) == 1
    assert harness.tokenizer.decode(result.inputs[2]).count(f"a!{END}\n<|start|>user") == 2


def test_tokens_whose_text_is_an_end_token_do_not_end_the_turn(env):
    result = Harness(agent_env=env).run([f"a{END}b", "c", "d"])

    assert len(result.samples) == 1
    result.assert_trains_what_was_sampled()


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("chatml", f"Let me see. {CALL}"),
        ("llama3", '{"parameters":{ "expression":"3+4" },"name":"calculator"}'),
        ("strips_old_thinking", f"<think>\nA sum.\n</think>\n\n{CALL}"),
    ],
)
def test_tokens_of_a_call_stay_although_the_template_formats_it_otherwise(template, call):
    harness = Harness(template, agent_tools=CALCULATOR)
    result = harness.run([call, call, "It is 7."])

    assert extends(result, 1)
    assert extends(result, 2)
    [sample] = result.samples
    assert [turn["content"] for turn in sample.turns] == [call, "7", call, "7", "It is 7."]
    assert (sample.response, sample.reward) == ("It is 7.", 1)
    result.assert_trains_what_was_sampled()


@pytest.mark.parametrize("template", ["strips_thinking", "strips_old_thinking"])
def test_tokens_branch_where_the_template_strips_thinking(env, template):
    harness = Harness(template, agent_env=env)
    result = harness.run(["hello", "<think>hm</think>Two", "<think>so</think>7"])

    assert extends(result, 1)
    assert not extends(result, 2)
    assert "think" not in harness.tokenizer.decode(result.inputs[2])
    # The branch shares the turn that was left alone, as it was sampled.
    assert result.inputs[2][: len(result.inputs[1])] == result.inputs[1]
    assert [(sample.trajectory_id, sample.reward) for sample in result.samples] == [(0, 1), (0, 1)]
    assert len(result.scored) == 1
    result.assert_trains_what_was_sampled()


def test_tokens_branches_count_as_one_trajectory(env):
    harness = Harness("strips_thinking", agent_env=env, n_samples_per_prompt=2)
    result = harness.run(lambda trajectory, turn: ["no", "<think></think>7"][trajectory])

    assert [sample.trajectory_id for sample in result.samples] == [0, 1, 1, 1]
    expected = {"reward": 0.5, "turns": 3, "branches": 2, "response_length": (9 + 51) / 2}
    assert {name: result.metrics[f"rollout/{name}"] for name in expected} == expected
