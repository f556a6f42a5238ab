"""Which prompts take the chat template when nobody says, and what then stops a reply."""

import datetime
import json

import pytest

from published_templates import BOS, EOS, published, source, tokenizer_for
from relax_rollout import DataConfig, load_data

QUESTION = "Name a river."
ASKED = [{"role": "user", "content": QUESTION}]


@pytest.fixture
def load(tmp_path):
    def load(tokenizer, prompt=QUESTION, *, eos=(EOS,), row=None, given=None, **settings):
        (path := tmp_path / "rows.jsonl").write_text(json.dumps({"input": prompt, **(row or {})}))
        config, ids = DataConfig(prompt_data=str(path), **settings), tokenizer.convert_tokens_to_ids(list(eos))
        return load_data(config, tokenizer, seed=0, max_prompt_tokens=9999, eos_token_ids=ids, **(given or {}))

    return load


def read_by_model(data, tokenizer):
    return tokenizer.decode(data.train.draw(0).tokens)


def templated(tokenizer, messages=ASKED, **arguments):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **arguments)


def test_encoding_templates_text_for_a_chat_tuned_model_unless_told_not_to(load):
    tokenizer, tuned = published("smollm2"), [EOS, "<|im_end|>"]
    assert read_by_model(load(tokenizer, eos=tuned), tokenizer) == templated(tokenizer)
    assert read_by_model(load(tokenizer, eos=tuned, apply_chat_template=False), tokenizer) == BOS + QUESTION


@pytest.mark.parametrize("name", ["qwen2_5_base", "phi3", "olmo3_instruct"])
def test_encoding_keeps_raw_text_for_a_base_model(load, name):
    """The last two write EOS after a conversation, which makes no model chat-tuned."""
    data = load(published(name))
    assert read_by_model(data, published(name)) == BOS + QUESTION
    assert data.end_of_turn == (frozenset(), None)


@pytest.mark.parametrize(
    "options",
    [
        {"system_prompt": "Be brief."},
        {"apply_chat_template_kwargs": {"enable_thinking": False}},
        {"apply_chat_template": True},
        {"row": {"tools": [{"name": "atlas"}]}, "tool_key": "tools"},
        {"given": {"own_template": True}},
        {"given": {"takes_turns": True}},
        {"prompt": ASKED},
        {"prompt": f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n", "apply_chat_template": False},
    ],
)
def test_encoding_stops_a_base_model_at_the_end_of_turn_whenever_the_template_is_used(load, options):
    tokenizer = published("qwen3")
    data = load(tokenizer, **options)
    assert read_by_model(data, tokenizer).count(f"<|im_start|>user\n{QUESTION}<|im_end|>") == 1
    assert data.end_of_turn.token_ids == {tokenizer.convert_tokens_to_ids("<|im_end|>")}


@pytest.mark.parametrize("asked", [None, True])
@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "mistral", "gemma3", "deepseek_r1_distill"])
def test_encoding_gives_a_text_that_has_the_template_the_tokens_of_its_messages(load, name, asked):
    tokenizer = published(name)
    whole, options = templated(tokenizer), {"apply_chat_template": asked, "given": {"own_template": True}}
    for text in (whole, whole.removeprefix(BOS), *([BOS + QUESTION] if whole.startswith(BOS) else [])):
        assert read_by_model(load(tokenizer, text, **options), tokenizer) == whole


def test_encoding_names_an_end_of_turn_that_the_tokenizer_lacks(load):
    tokenizer = tokenizer_for(source("smollm2"), with_markers=False)
    assert load(tokenizer, ASKED).end_of_turn == (frozenset(), "<|im_end|>")


def test_loading_gives_the_same_prompts_for_the_same_date(load):
    first, second = (
        load(published("llama3_2"), ASKED, chat_template_date=datetime.date(2030, 1, day)).train for day in (1, 2)
    )
    assert "Today Date: 01 Jan 2030" in first.draw(0).text
    assert first.fingerprint != second.fingerprint
    assert first.fingerprint == load(published("llama3_2"), ASKED, chat_template_date="2030-01-01").train.fingerprint
