"""The rows of SFT and DPO: which tokens are trained, for every layout and every published chat template."""

import csv
import json

import numpy as np
import pytest
import torch

from published_templates import NAMES, published, source, tokenizer_for
from relax_core import InputError
from relax_rollout import DataConfig
from relax_rollout.data.loading import load_data
from tiny_multimodal import FAMILIES, load_processor, reference_inputs, tiny_multimodal, write_image

CHATML = source("qwen2")
END = "<|im_end|>"
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
TOOLS = [{"type": "function", "function": {"name": "adder", "description": "Adds.", "parameters": PARAMETERS}}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(number):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": "adder", "arguments": {"a": number}}}


def result(number):
    return {"role": "tool", "content": f"Result{number}", "tool_call_id": f"call{number:05}"}


@pytest.fixture
def load(tmp_path):
    def loaded(rows, tokenizer=None, loss_type="sft", *, context=10_000, processor=None, **settings):
        (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = DataConfig(**{"prompt_data": str(file), "rollout_shuffle": False, **settings})
        tokenizer = tokenizer or published("qwen2")
        eos = [tokenizer.convert_tokens_to_ids(END)]
        options = {"processor": processor, "eos_token_ids": eos, "loss_type": loss_type}
        return load_data(config, tokenizer, seed=0, max_prompt_tokens=context - 1, **options)

    return loaded


def runs(response, tokenizer):
    """Each run of trained tokens, as the text before it and its own text."""
    edges = np.flatnonzero(np.diff(response.loss_mask, append=False)) + 1
    spans = zip(edges[::2], edges[1::2], strict=True)
    return [(tokenizer.decode(response.tokens[:a]), tokenizer.decode(response.tokens[a:b])) for a, b in spans]


def trained(data, tokenizer=None, row=0):
    tokenizer = tokenizer or published("qwen2")
    return [text for response in data.train.draw(row).responses for _, text in runs(response, tokenizer)]


@pytest.mark.parametrize("name", NAMES)
def test_responses_follow_generations_prompt_and_end_the_turn_under_any_template(load, name):
    tokenizer = published(name)
    messages = [
        {"role": "system", "content": "Rules"},
        user("Ask1"),
        assistant("Say1"),
        user("Ask2"),
        assistant("Say2"),
    ]
    calls = [user("Ask1"), assistant("", tool_calls=[call(71), call(72)]), result(71), result(72), assistant("Say2")]
    data = load([{"messages": messages}, {"messages": calls, "tools": TOOLS}], tokenizer)
    found = [run for response in data.train.draw(0).responses for run in runs(response, tokenizer)]
    assert [before for before, _ in found] == [data.render(messages[:2]), data.render(messages[:4])]
    end = data.render.end_of_turn
    ends = (*(tokenizer.decode([token]) for token in end.token_ids), *filter(None, [end.text]))
    for (_, text), said in zip(found, ["Say1", "Say2"], strict=True):
        assert [word for word in ("Rules", "Ask", "Say1", "Say2") if word in text] == [said]
        assert text.endswith(ends)
        assert sum(map(text.count, ends)) == 1
    text = "".join(trained(data, tokenizer, row=1))
    assert [text.count(word) for word in ("71", "72", "Say2", "Result", "Ask", "Adds")] == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("name", NAMES)
def test_responses_keep_their_reasoning_under_any_template(load, name):
    tokenizer = published(name)
    first, second = assistant("Say1", reasoning_content="Why1"), assistant("<think>\nWhy2\n</think>\n\nSay2")
    row = {"messages": [user("Ask1"), first, user("Ask2"), second]}
    switches = {name: True for name in ("enable_thinking", "thinking") if name in tokenizer.chat_template}
    texts = trained(load([row], tokenizer, apply_chat_template_kwargs=switches), tokenizer)
    for number, text in enumerate(texts, start=1):
        assert 0 <= text.index(f"Why{number}") < text.index(f"Say{number}")
        assert text.count("</think>") <= 1
    assert len(texts) == 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", ["<think>\nWhy\n</think>\n\nSay<|im_end|>"]),
        ("deepseek_r1_distill", ["Why\n</think>\n\nSay<\uff5cend\u2581of\u2581sentence\uff5c>"]),
        ("glm4_7", ["Why</think>Say<|user|>"]),
        (
            "gptoss",
            ["<|channel|>analysis<|message|>Why<|end|><|start|>assistant<|channel|>final<|message|>Say<|return|>"],
        ),
    ],
)
def test_reasoning_takes_the_models_own_form_however_the_row_has_it(load, name, expected):
    for reply in (assistant("Say", thinking="Why"), assistant("<think>Why</think>Say")):
        assert trained(load([{"messages": [user("Ask"), reply]}], published(name)), published(name)) == expected


def test_reasoning_is_refused_where_the_prompt_turns_thinking_off(load):
    row = {"messages": [user("Ask"), assistant("Say", reasoning_content="Why")]}
    with pytest.raises(InputError, match=r"line 1: a reply has reasoning.*enable_thinking"):
        load([row], published("qwen3"), apply_chat_template_kwargs={"enable_thinking": False})


def test_a_text_never_teaches_the_model_to_stop_before_its_call(load):
    apart = [user("Ask"), assistant("Checking."), assistant("", tool_calls=[call(71)])]
    for name, has_text in (("qwen2_5", True), ("llama3_1", False)):
        [text] = trained(load([{"messages": apart, "tools": TOOLS}], published(name)), published(name))
        assert ("71" in text, "Checking." in text) == (True, has_text)


def test_responses_equal_the_mask_of_a_template_that_marks_them(load):
    marked = CHATML.replace(
        "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}",
        "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}{% generation %}"
        "{{message['content'] + '<|im_end|>'}}{% endgeneration %}{% else %}{{message['content'] + '<|im_end|>'}}"
        "{% endif %}{{'\n'}}",
    )
    tokenizer, messages = tokenizer_for(marked), [user("Ask é"), assistant("\n Say ü "), user("On"), assistant("End")]
    expected = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    [response] = load([{"messages": messages}], tokenizer).train.draw(0).responses
    assert response.tokens.tolist() == expected["input_ids"][:-1]
    assert response.loss_mask.tolist() == expected["assistant_masks"][:-1]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": "Ask", "completion": "Say"}, {}),
        ({"input": "Ask", "response": "Say", "label": 3}, {}),
        ({"input": "Ask", "label": "Say"}, {}),
        ({"q": "Ask", "a": "Say"}, {"input_key": "q", "label_key": "a"}),
        ({"q": "Ask", "a": "Say", "response": "No"}, {"input_key": "q", "response_key": "a"}),
        ({"instruction": "Ask", "input": "", "output": "Say"}, {}),
        ({"prompt": [user("Ask")], "completion": [assistant("Say")]}, {}),
        ({"messages": [user("Ask")], "label": "Say"}, {}),
        ({"messages": [user("Ask"), assistant("Say"), user("Unanswered"), assistant(" ")]}, {}),
        ({"messages": [user("Ask"), assistant("Say"), user("Thanks")], "label": "positive"}, {}),
        ({"prompt": "Ask", "messages": [user("Ask"), assistant("Say")], "label": "geography"}, {}),
        ({"messages": [user("Ask"), assistant("Say")], "response": None}, {}),
        ({"messages": [user("Ask"), assistant("Say")], "output": "run.log"}, {"response_key": "messages"}),
        ({"messages": json.dumps([user("Ask"), assistant("Say")])}, {}),
        ({"conversations": [{"from": "human", "value": "Ask"}, {"from": "gpt", "value": "Say"}]}, {}),
        ({"prompt": "Ask", "chosen": [user("Ask"), assistant("Say")], "rejected": []}, {}),
    ],
)
def test_every_layout_of_sft_gives_the_same_tokens(load, row, settings):
    [expected] = load([{"messages": [user("Ask"), assistant("Say")]}]).train.draw(0).responses
    [response] = load([row], **settings).train.draw(0).responses
    assert (response.tokens.tolist(), response.loss_mask.tolist()) == (
        expected.tokens.tolist(),
        expected.loss_mask.tolist(),
    )


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": "Ask", "chosen": "Yes", "rejected": "No"}, {}),
        ({"prompt": [user("Ask")], "chosen": [assistant("Yes")], "rejected": [assistant("No")]}, {}),
        ({"chosen": [user("Ask"), assistant("Yes")], "rejected": [user("Ask"), assistant("No")]}, {}),
        ({"prompt": "Ask", "chosen": [user("Ask"), assistant("Yes")], "rejected": [user("Ask"), assistant("No")]}, {}),
        ({"input": "Ask", "good": "Yes", "bad": "No"}, {"chosen_key": "good", "rejected_key": "bad"}),
        (
            {
                "conversations": [{"from": "human", "value": "Ask"}],
                "chosen": {"from": "gpt", "value": "Yes"},
                "rejected": {"from": "gpt", "value": "No"},
            },
            {},
        ),
    ],
)
def test_every_layout_of_dpo_gives_the_same_pair(load, row, settings):
    data = load([row], loss_type="dpo", **settings)
    found = [(each.rejected, runs(each, published("qwen2"))) for each in data.train.draw(0).responses]
    prompt = data.render([user("Ask")])
    assert found == [(False, [(prompt, f"Yes{END}")]), (True, [(prompt, f"No{END}")])]


def test_only_the_turns_that_a_row_asks_for_are_trained(load):
    history = [user("Ask"), assistant("Old"), user("Again")]
    assert trained(load([{"prompt": history, "completion": "New"}])) == [f"New{END}"]
    assert trained(load([{"messages": [*history, assistant("New")]}])) == [f"Old{END}", f"New{END}"]
    assert trained(load([{"messages": [assistant("Hi"), user("Ask"), assistant("New")]}])) == [f"New{END}"]
    history[1]["weight"] = 0
    assert trained(load([{"messages": [*history, assistant("New")]}])) == [f"New{END}"]
    pair = {"chosen": [*history, assistant("Yes")], "rejected": [*history, assistant("No")]}
    assert trained(load([pair], loss_type="dpo")) == [f"Yes{END}", f"No{END}"]


def test_plain_text_gets_bos_and_eos_and_no_template(load):
    [response] = load([{"input": "1+1=", "label": 2}], apply_chat_template=False).train.draw(0).responses
    assert runs(response, published("qwen2")) == [("<bos>1+1=", "2<eos>")]


def test_a_spreadsheet_gives_the_same_rows(load, tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["Prompt", "Chosen", "Rejected"], ["Ask", "1.50", 'a;\n"b"']])
    assert trained(load([], loss_type="dpo", prompt_data=str(tmp_path / "rows.csv"))) == [
        f"1.50{END}",
        f'a;\n"b"{END}',
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_images_anywhere_in_a_conversation_get_the_processors_tokens(load, tmp_path, family):
    folder = tiny_multimodal(family)
    processor, images = load_processor(folder), [write_image(tmp_path / f"{n}.png", seed=n) for n in range(2)]
    messages = [user("<image>Ask"), assistant("Say"), user("And <image>?"), assistant("End")]
    data = load([{"messages": messages, "images": list(map(str, images))}], processor.tokenizer, processor=processor)
    prompt = data.train.draw(0)
    [response] = prompt.responses
    expected = reference_inputs(folder, "".join(response.texts), images)["input_ids"][0]
    assert torch.equal(torch.from_numpy(response.tokens), expected)
    assert [text[:3] for _, text in runs(response, processor.tokenizer)] == ["Say", "End"]
    assert [item.positions.tolist() for item in response.media] == [item.positions.tolist() for item in prompt.media]


GOOD_PAIR = {"prompt": "Ask", "chosen": "Yes", "rejected": "No"}
GOOD_CHAT = {"messages": [user("Ask"), assistant("Say")]}


@pytest.mark.parametrize(
    ("loss_type", "good", "bad", "cause"),
    [
        ("sft", GOOD_CHAT, {"messages": [user("Ask")]}, "nothing to train on"),
        ("sft", GOOD_CHAT, {"messages": []}, "nothing to train on"),
        ("sft", GOOD_CHAT, {"messages": None}, "nothing to train on"),
        ("sft", GOOD_CHAT, {"messages": [user("Ask"), assistant("")]}, "nothing to train on"),
        ("sft", GOOD_CHAT, {"messages": [user("Ask"), assistant("Say", weight=0)]}, "nothing to train on"),
        ("sft", GOOD_CHAT, {"messages": [user("Ask"), assistant("Say" * 100)]}, "longer than the context of 200"),
        ("dpo", GOOD_PAIR, GOOD_PAIR | {"rejected": "Yes"}, "the same response as chosen and as rejected"),
        ("dpo", GOOD_PAIR, GOOD_PAIR | {"rejected": None}, "an empty chosen or rejected response"),
        ("dpo", GOOD_PAIR, GOOD_PAIR | {"rejected": "No" * 100}, "longer than the context of 200"),
    ],
)
def test_a_row_that_cannot_be_learned_is_named_and_costs_no_other(load, caplog, loss_type, good, bad, cause):
    data = load([good, bad, good], loss_type=loss_type, context=200)
    assert [data.train.draw(index).metadata["row"] for index in range(len(data.train))] == [1, 3]
    assert data.unusable | data.too_long == {"rows": 1}
    [warning] = caplog.messages
    assert cause in warning
    assert "line 2" in warning
    with pytest.raises(InputError, match=cause):
        load([bad], loss_type=loss_type, context=200)


@pytest.mark.parametrize(
    ("loss_type", "row", "settings", "cause"),
    [
        ("sft", {"input": "Ask", "answer": "Say"}, {}, r"no column 'response' \(response_key\)"),
        ("sft", {"input": "Ask", "response": "Say", "a": 1}, {"label_key": "a"}, "Name it with --response-key"),
        ("sft", GOOD_CHAT | {"output": "run.log"}, {}, "could be 'output' or .* --response-key messages"),
        ("sft", {"input": "Ask", "response": {"a": 1}}, {}, "must be text or messages"),
        ("sft", {"input": "Ask", "response": "half \ud83d"}, {}, "half of a character"),
        ("dpo", {"prompt": "Ask", "chosen": "Yes", "reject": "No"}, {}, "no column 'rejected'"),
        ("dpo", {"chosen": [user("A"), assistant("Y")], "rejected": [user("B"), assistant("N")]}, {}, "share"),
    ],
)
def test_a_mistaken_row_is_refused_by_its_line(load, loss_type, row, settings, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        load([row], loss_type=loss_type, **settings)


@pytest.mark.parametrize("first", [{"input": "Ask", "label": 1}, GOOD_CHAT])
def test_a_response_that_the_first_row_lacks_is_never_passed_over(load, first):
    with pytest.raises(InputError, match="line 2: this row has a 'response'"):
        load([first, first | {"response": "Wanted"}])


def test_the_fingerprint_covers_the_responses(load):
    one, other = (load([GOOD_PAIR | {"rejected": text}], loss_type="dpo").train.fingerprint for text in ("No", "Nay"))
    assert one != other
