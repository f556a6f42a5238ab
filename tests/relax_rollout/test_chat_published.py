"""Every role reaches the model under every published chat template."""

import datetime
import json

import pytest

from published_templates import BOS, EOS, NAMES, published, source, tokenizer_for
from relax_core import InputError
from relax_rollout.chat.template import date_in
from relax_rollout.chat.turns import TemplatedText
from relax_rollout.data.rendering import ChatRenderer

SCHEMA = {
    "name": "ferry_times",
    "description": "Lists sailings",
    "parameters": {"type": "object", "properties": {"harbour": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": SCHEMA}]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*harbours, content="", ids=False):
    calls = [{"type": "function", "function": {"name": "ferry_times", "arguments": {"harbour": h}}} for h in harbours]
    calls = [{"id": f"call_{h}", **call} for h, call in zip(harbours, calls, strict=True)] if ids else calls
    return say("assistant", content, tool_calls=calls)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SYSTEM, DEVELOPER = say("system", "Keep to timetables"), say("developer", "Spell out numbers")
ASK, ANSWER, AGAIN = say("user", "When do boats go"), say("assistant", "Around noon"), say("user", "And in winter")
RESULT = say("tool", "Thrice daily")
CONVERSATIONS = {
    "system": ([SYSTEM, ASK, ANSWER, AGAIN], []),
    "developer": ([DEVELOPER, ASK], []),
    "system and developer": ([SYSTEM, DEVELOPER, ASK], TOOLS),
    "later system": ([ASK, ANSWER, SYSTEM, AGAIN, DEVELOPER], []),
    "one role twice": ([ASK, AGAIN], []),
    "greeting": ([SYSTEM, ANSWER, ASK], []),
    "parts": ([say("system", parts("Be ", "terse")), say("user", parts("Which ", "pier"))], []),
    "bare schemas": ([ASK], [SCHEMA, {"name": "ring_the_bell"}]),
    "call": ([ASK, calling("Oban"), RESULT], TOOLS),
    "call without schemas": ([SYSTEM, ASK, calling("Oban", content="Let me look"), RESULT, ANSWER, AGAIN], []),
    "reasoned call": ([ASK, {**calling("Oban", content="Let me look"), "reasoning_content": "Hm"}, RESULT], TOOLS),
    "two calls": (
        [
            ASK,
            calling("Oban", "Uig", ids=True),
            say("tool", "Only Sundays", tool_call_id="call_Uig"),
            say("tool", "Thrice daily", tool_call_id="call_Oban"),
            AGAIN,
        ],
        TOOLS,
    ),
    "result of no call": ([ASK, ANSWER, RESULT], TOOLS),
}


def words_of(messages, tools):
    for message in messages:
        content = message["content"]
        yield content if isinstance(content, str) else "".join(part["text"] for part in content)
        for call in message.get("tool_calls", ()):
            yield from (call["function"]["name"], "harbour", call["function"]["arguments"]["harbour"])
    for tool in tools:
        function = tool.get("function", tool)
        yield from (function["name"], function.get("description", ""))
        yield from function.get("parameters", {}).get("properties", ())


@pytest.mark.parametrize("name", NAMES)
def test_rendering_shows_every_role_whole(name):
    render = ChatRenderer(published(name))
    templated = TemplatedText(render.template)
    for title, (messages, tools) in CONVERSATIONS.items():
        text = render(messages, tools)
        assert [word for word in words_of(messages, tools) if word not in text] == [], title
        # These are what arguments encoded twice, or a list or an object that Python printed, would leave.
        assert [mess for mess in ('\\"Oban', "'harbour': 'Oban'", "'type': 'text'") if mess in text] == [], title
        assert text.count("Oban") <= 1 + text.count("call_Oban"), title
        assert templated.matches(text), title
    assert templated.matches(render([ASK]).removeprefix(BOS))
    assert not templated.matches(f"What does {templated.generation_prompt} mean in a prompt?")
    assert not templated.matches(f"{BOS}When do boats go")
    assert render.end_of_turn.token_ids


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe"])
def test_rendering_leaves_alone_what_a_template_shows(name):
    messages = [SYSTEM, ASK, calling("Oban"), RESULT]
    render = ChatRenderer(published(name))
    expected = published(name).apply_chat_template(messages, TOOLS, tokenize=False, add_generation_prompt=True)
    assert render(messages, TOOLS) == expected
    assert not render.adaptations


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_2", "smollm2", "gemma", "mistral"])
def test_rendering_shows_developer_as_system(name):
    render = ChatRenderer(published(name))
    assert render([DEVELOPER, ASK]) == render([{**DEVELOPER, "role": "system"}, ASK])


def test_rendering_keeps_a_developer_role_that_the_template_knows():
    template = "{% for m in messages %}{{ {'developer': 'RULE', 'user': 'ASK'}[m.role] }} {{ m.content }} {% endfor %}"
    assert ChatRenderer(tokenizer_for(template))([DEVELOPER, ASK]) == "RULE Spell out numbers ASK When do boats go "


def test_rendering_folds_system_into_the_first_turn_where_there_is_no_such_role():
    render = ChatRenderer(published("gemma"))
    assert render([SYSTEM, ASK]) == render([say("user", "Keep to timetables\n\nWhen do boats go")])


def test_rendering_gives_json_text_to_a_template_that_wants_it():
    text = ChatRenderer(published("deepseekv3"))([ASK, calling("Oban"), RESULT])
    assert json.loads(text.partition("```json")[2].partition("```")[0]) == {"harbour": "Oban"}


def test_rendering_pairs_each_call_with_its_result_where_a_turn_holds_one():
    text = ChatRenderer(published("llama3_1"))(*CONVERSATIONS["two calls"])
    order = ["Uig", "Only Sundays", "Oban", "Thrice daily"]
    assert sorted(order, key=text.index) == order


def test_rendering_moves_an_image_that_a_tool_message_would_lose():
    template = (
        "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text or ('<img>' if m.role == 'user' else '') }}{% endfor %}"
        "{% endif %}{% endfor %}"
    )
    result = say("tool", [{"type": "image"}, *parts("A chart")])
    assert "<img>A chart" in ChatRenderer(tokenizer_for(template))([ASK, ANSWER, result])


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages[-1].content }}", r"drops message 1 \(user\)"),
        ("{{ raise_exception('one turn only') if messages[1] }}{{ messages[0].content }}", "one turn only"),
    ],
)
def test_rendering_refuses_what_a_template_cannot_express(template, cause):
    render = ChatRenderer(tokenizer_for(template))
    assert render([SYSTEM, ASK]) == "Keep to timetables\n\nWhen do boats go"
    with pytest.raises(InputError, match=cause):
        render([ASK, ANSWER, AGAIN])


def test_rendering_probes_a_shape_once(monkeypatch):
    tokenizer, calls = tokenizer_for(source("gemma")), []
    render, apply = ChatRenderer(tokenizer), tokenizer.apply_chat_template
    render([SYSTEM, ASK])
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(a) or apply(*a, **k))
    render([SYSTEM, AGAIN])
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("qwen2_5_base", {"<|im_end|>"}),
        ("qwen3", {"<|im_end|>"}),
        ("llama3_1_v2", {"<|eot_id|>"}),
        ("gemma3", {"<end_of_turn>"}),
        ("mistral", {EOS}),
        ("phi3", {"<|end|>"}),
        ("cohere2", {"<|END_OF_TURN_TOKEN|>"}),
        ("gptoss", {"<|return|>"}),
        ("glm4moe", {"<|user|>"}),
        ("olmo3_instruct", {"<|im_end|>", EOS}),
        ("smolvlm", {"<end_of_utterance>"}),
    ],
)
def test_turns_finds_the_end_of_turn(name, ends):
    end = ChatRenderer(published(name)).end_of_turn
    assert (set(published(name).convert_ids_to_tokens(list(end.token_ids))), end.text) == (ends, None)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}", "<|im_end|>"),
        ("{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n{% endfor %}", "\nUser:"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", None),
    ],
)
def test_turns_gives_text_for_an_end_that_is_no_token(template, text):
    assert ChatRenderer(tokenizer_for(template, with_markers=False)).end_of_turn == (frozenset(), text)


@pytest.mark.parametrize("name", [name for name in NAMES if "strftime_now" in source(name)])
def test_template_is_told_the_date_of_the_run(name):
    tokenizer, day = published(name), datetime.date(2031, 3, 9)
    assert date_in(ChatRenderer(tokenizer, date=day)([ASK], TOOLS)) == day
    today = tokenizer.apply_chat_template([ASK], TOOLS, tokenize=False, add_generation_prompt=True)
    assert ChatRenderer(tokenizer, date=date_in(today))([ASK], TOOLS) == today


def test_template_names_the_arguments_that_it_never_reads():
    arguments = {"enable_thinking": False, "enable_thinkng": False, "continue_final_message": True}
    assert ChatRenderer(published("qwen3"), arguments).template.unread_arguments() == ["enable_thinkng"]
