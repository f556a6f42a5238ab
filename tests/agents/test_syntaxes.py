"""Tool calls and thinking in each family's own syntax, under its published chat template."""

import json
import logging
from typing import NamedTuple

import pytest

from agent_runs import TEMPLATES, Harness, hermes_call, make_tokenizer
from published_templates import NAMES, published, tokenizer_for
from relax_core import InputError
from relax_rollout.agents.tool_parsers import built_in

CALCULATOR = ["builtin:calculator"]
ASKED = {"role": "user", "content": "Hi."}
XML = "<tool_call>\n<function=calculator>\n<parameter=expression>\nSUM\n</parameter>\n</function>\n</tool_call>"
GLM = "<tool_call>calculator\n<arg_key>expression</arg_key>\n<arg_value>SUM</arg_value>\n</tool_call>"
GEMMA = '<|tool_call>call:calculator{expression:<|"|>SUM<|"|>}<tool_call|>'
HARMONY = '<|channel|>commentary to=functions.calculator <|constrain|>json<|message|>{"expression":"SUM"}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


class Family(NamedTuple):
    """How a model writes, which is not always how its template does."""

    call: str
    thought: str = ""
    call_end: str | None = None
    answer: str = "7"

    def calling(self, expression):
        text = self.thought + self.call.replace("SUM", expression)
        return [*text, self.call_end] if self.call_end else text


FAMILIES = {
    "qwen3": Family(hermes_call("calculator", expression="SUM"), "<think>\nHm.\n</think>\n\n"),
    "qwen3_5_think": Family(XML, "Hm.\n</think>\n\n"),
    "qwen3_5_nothink": Family(f"Let me see.\n\n{XML}"),
    "qwen3_coder": Family(XML),
    "glm4moe": Family(GLM, "\n<think>Hm.</think>\n", "<|observation|>"),
    "glm4_7": Family(GLM.replace("\n", ""), "Hm.</think>", "<|observation|>"),
    "gptoss": Family(HARMONY, ANALYSIS, "<|call|>", "<|channel|>final<|message|>7"),
    "gemma4": Family(GEMMA, "<|channel>thought\nHm.<channel|>", "<|tool_response>"),
    "gemma4_v5": Family(f"Let me see.{GEMMA}", "<|channel>thought\nHm.<channel|>", "<|tool_response>"),
    "mistral_medium_3_5": Family('[TOOL_CALLS]calculator[ARGS]{"expression":"SUM"}', "[THINK]Hm.[/THINK]"),
    "olmo3_instruct": Family("<function_calls>calculator(expression='SUM')</function_calls>", "", "<|im_end|>"),
    "lfm2_2_5": Family('<|tool_call_start|>[calculator(expression="SUM")]<|tool_call_end|>', "<think>Hm.</think>"),
    "llama3_1": Family('<|python_tag|>{"name":"calculator","parameters":{"expression":"SUM"}}'),
}
TYPES = {"text": "string", "digits": "string", "count": "integer", "share": "number", "on": "boolean"}
TYPES |= {"items": "array", "table": "object"}
PROPERTIES = {name: {"type": kind, "description": "A value."} for name, kind in TYPES.items()}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": PROPERTIES}}}]
ARGUMENTS = {"text": " é, [b]: {c} = (d) <e> ", "digits": "12", "count": -3, "share": 0.5, "on": False}
ARGUMENTS |= {"items": ["x", 2], "table": {"k": [True]}}
UNREADABLE = ("deepseekv4", "inkling", "muse")


def harness_for(name, **settings):
    return Harness(published(name), rollout_max_response_len=2000, **{"agent_tools": CALCULATOR} | settings)


def outputs(result):
    return [turn["content"] for turn in result.samples[-1].turns if turn["role"] == "tool"]


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_run_and_the_sampled_ids_are_trained(name):
    family, harness = FAMILIES[name], harness_for(name)
    result = harness.run([family.calling("1111*3"), family.calling("2222*4"), family.thought + family.answer])

    assert outputs(result) == ["3333", "8888"]
    assert [result.metrics[f"rollout/{key}"] for key in ("tool_calls", "tool_errors", "reward")] == [2, 0, 1]
    [sample] = result.samples
    result.assert_trains_what_was_sampled()
    # What the model read between its turns is what the template writes after a call.
    call = {
        "id": "probe0000",
        "type": "function",
        "function": {"name": "calculator", "arguments": {"expression": "E"}},
    }
    told = {"role": "tool", "tool_call_id": call["id"], "content": "3333"}
    history = [ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}, told]
    expected = harness.tokenizer.apply_chat_template(history, tokenize=False, add_generation_prompt=True)
    end_token = len(result.inputs[0]) + len(result.replies[0]) - 1
    between = harness.tokenizer.decode(sample.tokens[end_token : len(result.inputs[1])])
    assert "3333" in between
    assert expected.endswith(between)


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_that_are_malformed_are_told_to_the_model(name):
    family, harness = FAMILIES[name], harness_for(name)
    broken = family._replace(call=family.call.partition("SUM")[0] + "1")
    result = harness.run([broken.calling(""), family.calling("1111*3"), family.answer])

    error, value = outputs(result)
    assert (error.startswith("Error: the call"), value) == (True, "3333")
    assert "Error: the call" in harness.tokenizer.decode(result.inputs[1])
    assert [result.metrics[f"rollout/{key}"] for key in ("tool_calls", "tool_errors", "reward")] == [2, 1, 1]
    result.assert_trains_what_was_sampled()


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.thought and name != "gptoss"])
def test_calls_in_thinking_do_not_run(name):
    family = FAMILIES[name]
    result = harness_for(name).run([family.thought.replace("Hm.", family.call) + family.answer])

    assert [result.metrics[f"rollout/{key}"] for key in ("tool_calls", "reward")] == [0, 1]


def test_calls_run_after_thinking_that_is_never_closed():
    result = harness_for("qwen3_5_think").run(["Hm.\n" + XML.replace("SUM", "3+4"), "7"])

    assert (outputs(result), len(result.samples)) == (["7"], 1)


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith(UNREADABLE)])
def test_parser_reads_back_the_typed_calls_that_a_template_writes(name):
    if name in ("lfm2", "lfm2_v3"):  # These write no calls, and do not say how to.
        with pytest.raises(InputError, match=r"Cannot tell.*lfm2"):
            harness_for(name)
        return
    harness = harness_for(name)
    chat, calls = harness.agent.chat, [{"name": "f", "arguments": ARGUMENTS}, {"name": "g.h-i", "arguments": {}}]
    entries = [{"id": f"probe000{n}", "type": "function", "function": call} for n, call in enumerate(calls)]
    whole = chat.render([ASKED, {"role": "assistant", "content": "", "tool_calls": entries}], TOOLS)
    turns = chat.end_of_turn.split(whole.partition("Hi.")[2])
    if name.startswith(("llama3_1", "llama3_2")):  # A call must be the whole reply.
        turns = [turn.rpartition("<|end_header_id|>")[2] for turn in turns]

    found = [call for turn in turns for call in chat.read(turn, "", TOOLS).calls]
    assert json.dumps(found, sort_keys=True) == json.dumps(calls, sort_keys=True)


def test_calls_of_one_turn_all_run():
    result = harness_for("qwen3_coder").run([XML.replace("SUM", "1+1") + "\n" + XML.replace("SUM", "2+2"), "7"])

    assert (outputs(result), len(result.samples)) == (["2", "4"], 1)


@pytest.mark.parametrize(
    ("syntax", "text", "arguments"),
    [
        ("qwen3_coder", XML.replace("SUM", "  a\n</function>\n"), {"expression": "  a\n</function>\n"}),
        ("qwen3_coder", "<function=f><parameter=count>many</parameter></function>", {"count": "many"}),
        ("qwen3_coder", "<function=f><parameter=text>[1]</parameter></function>", {"text": "[1]"}),
        ("glm45", GLM.replace("SUM", "</tool_call>"), {"expression": "</tool_call>"}),
        ("hermes", hermes_call("f", text="</tool_call>"), {"text": "</tool_call>"}),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"count\\": 1}"}</tool_call>', {"count": 1}),
        ("olmo3", '<function_calls>\nf(\n  text="a)\\nb"\n)\n</function_calls>', {"text": "a)\nb"}),
    ],
)
def test_parser_keeps_awkward_values_whole(syntax, text, arguments):
    assert [call["arguments"] for call in built_in(syntax)(text, tools=TOOLS).calls] == [arguments]


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("qwen3_coder", XML.replace("</parameter>", "")),
        ("qwen3_coder", XML.replace("SUM", "1\n<parameter=other>\n2")),
        ("glm45", GLM.replace("</arg_key>", "")),
        ("olmo3", "<function_calls>f(1)</function_calls>"),
        ("mistral", "[TOOL_CALLS]f[ARGS][1]"),
        ("mistral_v3", '[TOOL_CALLS] ["f()"]'),
        ("mistral_v3", "[TOOL_CALLS] [[]]"),
    ],
)
def test_parser_refuses_a_call_that_would_lose_an_argument(syntax, text):
    with pytest.raises(ValueError, match="call"):
        built_in(syntax)(text, tools=TOOLS)


def test_parser_decodes_an_argument_whose_type_is_a_reference():
    tools = [{"name": "calculator", "parameters": {"properties": {"expression": {"$ref": "#/$defs/Sum"}}}}]
    [call] = built_in("qwen3_coder")(XML.replace("SUM", '{"a": 1}'), tools=tools).calls

    assert call["arguments"] == {"expression": {"a": 1}}


@pytest.mark.parametrize(
    ("written", "call"),
    [
        (
            "' ' + [dict(m.tool_calls[0].function, id=m.tool_calls[0].id)] | tojson",
            '[TOOL_CALLS] [{"name":"calculator","arguments":{"expression":"3+4"},"id":"Abc123xyz"}]',
        ),
        (
            "m.tool_calls[0].function.name + '[CALL_ID]' + m.tool_calls[0].id + '[ARGS]'"
            " + m.tool_calls[0].function.arguments | tojson",
            '[TOOL_CALLS]calculator[CALL_ID]Abc123xyz[ARGS]{"expression":"3+4"}',
        ),
    ],
)
def test_calls_keep_the_id_that_an_earlier_mistral_writes(written, call):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}: {{ m.content }}[/TOOL_RESULTS]"
        "{% elif m.tool_calls %}[TOOL_CALLS]{{ WRITTEN }}{{ eos_token }}"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    harness = Harness(tokenizer_for(template.replace("WRITTEN", written)), agent_tools=CALCULATOR)
    [sample] = harness.run([call, "7"]).samples

    assert f"{call}<eos>[TOOL_RESULTS]Abc123xyz: 7" in harness.tokenizer.decode(sample.tokens)


def test_tokens_branch_where_the_model_gives_the_turn_to_the_wrong_role():
    harness = harness_for("glm4moe")
    result = harness.run([FAMILIES["glm4moe"]._replace(call_end="<|user|>").calling("3+4"), "7"])

    assert "</tool_call><|observation|>" in harness.tokenizer.decode(result.inputs[1])
    assert len(result.samples) == 2
    result.assert_trains_what_was_sampled()


def test_environment_gets_the_whole_reply_and_the_template_only_its_parts(user_file):
    env = user_file("""
        class Env:
            def reset(self):
                self.said = []

            def step(self, text):
                self.said.append(text)
                return "More.", len(self.said) == 2, {"said": self.said}
    """)
    harness = harness_for("gptoss", agent_tools=[], agent_env=f"{env}:Env")
    result = harness.run([reply := f"{ANALYSIS}<|channel|>final<|message|>One", reply])

    assert result.samples[-1].metadata["said"] == [reply, reply]
    shown = "Hi.<|end|><|start|>assistant<|channel|>final<|message|>One<|end|><|start|>user<|message|>More."
    assert shown in harness.tokenizer.decode(result.inputs[1])
    result.assert_trains_what_was_sampled()


def with_response_template(chat_template, tag):
    tokenizer = make_tokenizer(chat_template)
    calls = {"open": f"<{tag}>", "close": f"</{tag}>", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": "{content}"}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"content": {}, "tool_calls": calls}}
    return tokenizer


@pytest.mark.parametrize("closing", ["</invoke>", "</invoke><|end|>"])
def test_response_template_of_the_tokenizer_reads_a_syntax_that_is_not_built_in(closing):
    tokenizer = with_response_template(TEMPLATES["chatml"].replace("tool_call>", "invoke>"), "invoke")
    tokenizer.response_template["fields"]["tool_calls"]["close"] = closing
    call = hermes_call("calculator", expression="3+4").replace("tool_call>", "invoke>")
    result = Harness(tokenizer, agent_tools=CALCULATOR).run([call, "7"])

    assert (outputs(result), len(result.samples)) == (["7"], 1)


@pytest.mark.parametrize(("parser", "output"), [("auto", "7"), ("hermes", "Error: the call is not closed")])
def test_response_template_of_the_tokenizer_wins_unless_a_parser_is_named(parser, output):
    harness = Harness(
        with_response_template(TEMPLATES["chatml"], "tool_call"), agent_tools=CALCULATOR, tool_call_parser=parser
    )
    [told] = outputs(harness.run([hermes_call("calculator", expression="3+4").removesuffix("</tool_call>"), "7"]))

    assert told.startswith(output)


@pytest.mark.parametrize(("change", "warning"), [({}, "Using hermes"), ({"version": 99}, "is not valid")])
def test_response_template_of_the_tokenizer_gives_way_if_it_does_not_fit(caplog, change, warning):
    tokenizer = with_response_template(TEMPLATES["chatml"], "invoke")
    tokenizer.response_template |= change
    with caplog.at_level(logging.WARNING):
        harness = Harness(tokenizer, agent_tools=CALCULATOR)

    assert outputs(harness.run([hermes_call("calculator", expression="3+4"), "7"])) == ["7"]
    assert warning in caplog.text
