"""Tokens in, tokens out, over several turns."""

import pytest

from agent_runs import BOS, END, OTHER_END, Stage, hermes_call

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


def extends(played, turn):
    before = played.inputs[turn - 1] + played.replies[turn - 1]
    return played.inputs[turn][: len(before)] == before


@pytest.mark.parametrize("template", ["chatml", "llama3", "strips_thinking"])
def test_tokens_are_never_encoded_again(env, template):
    stage = Stage(template, agent_env=env)
    played = stage.play([["he", "llo", END]] * 3)

    he, llo, hello = stage.tokenizer.convert_tokens_to_ids(["he", "llo", "hello"])
    assert stage.tokenizer.encode("hello", add_special_tokens=False) == [hello]
    assert played.inputs[1][: len(played.inputs[0]) + 2] == [*played.inputs[0], he, llo]
    [sample] = played.samples
    assert hello not in sample.tokens
    played.assert_trains_what_was_sampled()


@pytest.mark.parametrize("template", ["chatml", "llama3"])
@pytest.mark.parametrize("ending", ["end token", "stop string"])
def test_tokens_decode_to_the_templates_own_rendering(env, template, ending):
    stage = Stage(template, agent_env=env, rollout_stop=["!"] if ending == "stop string" else [])
    played = stage.play(["One!", "Two!", "Three!"])

    said = ["Hi.", "One!", "And?", "Two!", "So?"]
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(said)]
    decoded = stage.tokenizer.decode(played.inputs[2])
    assert decoded == stage.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert decoded.count(BOS) == (template == "llama3")
    [sample] = played.samples
    assert sample.turns == [*messages[1:], {"role": "assistant", "content": "Three!"}]
    played.assert_trains_what_was_sampled()


def test_tokens_survive_a_template_that_trims_and_another_end_token(env):
    stage = Stage("llama3", agent_env=env)
    played = stage.play([[" ", "a", "\n", OTHER_END], "", "c"])

    assert len(played.samples) == 1
    assert f" a\n{OTHER_END}<|start|>user" in stage.tokenizer.decode(played.inputs[2])
    played.assert_trains_what_was_sampled()


def test_tokens_keep_the_templates_end_after_a_stop_token_that_is_text(env):
    stage = Stage(agent_env=env, stop_tokens=["!"])
    played = stage.play([["a", "!"]] * 3)

    assert len(played.samples) == 1
    assert stage.tokenizer.decode(played.inputs[2]).count(f"a!{END}\n<|start|>user") == 2


def test_tokens_that_spell_an_end_token_are_not_one(env):
    played = Stage(agent_env=env).play([f"a{END}b", "c", "d"])

    assert len(played.samples) == 1
    played.assert_trains_what_was_sampled()


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("chatml", f"Let me see. {CALL}"),
        ("llama3", '{"parameters":{ "expression":"3+4" },"name":"calculator"}'),
        ("strips_old_thinking", f"<think>\nA sum.\n</think>\n\n{CALL}"),
    ],
)
def test_tokens_of_a_call_stay_although_the_template_spells_it_otherwise(template, call):
    stage = Stage(template, agent_tools=CALCULATOR)
    played = stage.play([call, call, "It is 7."])

    assert extends(played, 1)
    assert extends(played, 2)
    [sample] = played.samples
    assert [turn["content"] for turn in sample.turns] == [call, "7", call, "7", "It is 7."]
    assert (sample.response, sample.reward) == ("It is 7.", 1)
    played.assert_trains_what_was_sampled()


@pytest.mark.parametrize("template", ["strips_thinking", "strips_old_thinking"])
def test_tokens_branch_where_the_template_strips_thinking(env, template):
    stage = Stage(template, agent_env=env)
    played = stage.play(["hello", "<think>hm</think>Two", "<think>so</think>7"])

    assert extends(played, 1)
    assert not extends(played, 2)
    assert "think" not in stage.tokenizer.decode(played.inputs[2])
    # The branch shares the turn that was left alone, as it was sampled.
    assert played.inputs[2][: len(played.inputs[1])] == played.inputs[1]
    assert [(sample.trajectory_id, sample.reward) for sample in played.samples] == [(0, 1), (0, 1)]
    assert len(played.scored) == 1
    played.assert_trains_what_was_sampled()


def test_tokens_branches_count_as_one_trajectory(env):
    stage = Stage("strips_thinking", agent_env=env, n_samples_per_prompt=2)
    played = stage.play(lambda trajectory, turn: ["no", "<think></think>7"][trajectory])

    assert [sample.trajectory_id for sample in played.samples] == [0, 1, 1, 1]
    expected = {"reward": 0.5, "turns": 3, "branches": 2, "response_length": (9 + 51) / 2}
    assert {name: played.metrics[f"rollout/{name}"] for name in expected} == expected
