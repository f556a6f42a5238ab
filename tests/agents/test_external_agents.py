"""The endpoint under the official client, and the processes of --agent-command."""

import asyncio
import json
import logging
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil
import pytest

from agent_runs import END, OTHER_END, TEMPLATES, Harness, hermes_call
from published_templates import published
from relax_core import Status
from relax_core.episode import Limits
from relax_rollout import limits
from relax_rollout.agents.chat_format import ChatFormat
from relax_rollout.agents.conversation import Conversation
from relax_rollout.agents.endpoint import Endpoint

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
ASKED = {"role": "user", "content": "Add."}
PROGRAM = """
    import json, os, subprocess, sys
    from http.client import HTTPConnection

    def ask(messages):
        connection = HTTPConnection(os.environ["RELAX_BASE_URL"].removeprefix("http://"))
        key = {"Authorization": "Bearer " + os.environ["RELAX_SESSION_ID"]}
        connection.request("POST", "/v1/chat/completions", json.dumps({"messages": messages}), key)
        return json.load(connection.getresponse())["choices"][0]["message"]["content"]

    given = json.load(open(os.environ["RELAX_INPUT_JSON"]))
    open(f"{subprocess.Popen(['sleep', '600']).pid}.pid", "w").close()
    order = ask(given["messages"])
    if order == "fail":
        sys.exit("It all went wrong.")
    while order == "loop":
        ask(given["messages"])
    seen = {"stdin": sys.stdin.read(), "argv": sys.argv[1:], "given": given}
    json.dump({"reward": order, "metadata": seen}, open(os.environ["RELAX_OUTPUT_JSON"], "w"))
"""
# It has no tokenizer, so that it starts without importing transformers.
HANGING_RUN = """
    import asyncio, types
    from relax_core import Episode, Limits, Prompt, Request, SamplingParams
    from relax_rollout.agents.command import CommandAgent

    limits, chat = Limits(turns=1, context_length=9), types.SimpleNamespace(tool_error=None)
    request = Request(id="0", tokens=(), sampling=SamplingParams(max_new_tokens=1))
    agent = CommandAgent("sh -c 'sleep 600 & touch $!.pid hanging; wait'", None, chat, limits)
    asyncio.run(agent.play(Episode(Prompt(tokens=[]), request, limits, None)))
"""
PYTHON = f"{shlex.quote(sys.executable)} -S"


@dataclass
class InProcess:
    """An agent that runs `talk(client)` on the event loop, so that a test can assert inside it."""

    chat: ChatFormat
    talk: object
    limits = Limits(turns=8, context_length=4096)

    async def play(self, episode):
        self.endpoint = Endpoint(self.chat.tool_error)
        async with self.endpoint.session(Conversation(self.chat, episode)) as (url, key):
            assert url.startswith("http://127.0.0.1:")
            client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key)
            await self.talk(client)
        async with client:
            with pytest.raises(openai.AuthenticationError):
                await client.models.list()

    async def close(self):
        await self.endpoint.close()


def converse(talk, script, template="chatml"):
    harness = Harness(template)
    ends = harness.tokenizer.convert_tokens_to_ids([END, OTHER_END] if isinstance(template, str) else [])
    harness.agent = InProcess(ChatFormat(harness.data, harness.tokenizer, ends, "auto"), talk)
    result = harness.run(script)
    assert result.samples[-1].error is None
    result.assert_trains_what_was_sampled()
    return result


async def ask(client, messages, **options):
    return (await client.chat.completions.create(model="any", messages=messages, **options)).choices[0]


def survivors():
    pids = [int(file.stem) for file in Path().glob("*.pid")]
    assert pids
    deadline = time.monotonic() + 60
    while True:
        left = [p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("template", "call", "branches"),
    [
        ("chatml", "hello" + hermes_call("add", b=4, a="é"), 1),
        ("llama3", '{"parameters":{"b":4,"a":"é"},"name":"add"}', 1),
        ("strips_thinking", "<think>hm</think>" + hermes_call("add", b=4, a="é"), 2),
    ],
)
def test_endpoint_keeps_sampled_ids_when_the_client_reformats_calls(template, call, branches):
    async def talk(client):
        choice = await ask(client, [ASKED], tools=TOOLS)
        [made] = choice.message.tool_calls
        assert (choice.finish_reason, json.loads(made.function.arguments)) == ("tool_calls", {"a": "é", "b": 4})
        arguments = json.dumps(json.loads(made.function.arguments), sort_keys=True, indent=1)
        again = {"id": "mine", "type": "function", "function": {"name": "add", "arguments": arguments}}
        history = [
            ASKED,
            {"role": "assistant", "content": choice.message.content, "tool_calls": [again]},
            {"role": "tool", "tool_call_id": "mine", "content": [{"type": "text", "text": "7"}]},
        ]
        assert (await ask(client, history, tools=TOOLS)).message.content == "7"

    assert len(converse(talk, [call, "7"], template).samples) == branches


@pytest.mark.parametrize(("sent_back", "branches"), [({}, 1), ({"reasoning_content": ""}, 2)])
@pytest.mark.parametrize(
    ("name", "call", "answer"),
    [
        (
            "qwen3_5_think",
            "Hm.\n</think>\n\n<tool_call>\n<function=add>\n<parameter=a>\n4\n</parameter>\n</function>\n</tool_call>",
            "So.\n</think>\n\n7",
        ),
        (
            "gptoss",
            [
                "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
                '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":4}<|call|>',
            ],
            "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>7",
        ),
    ],
)
def test_endpoint_gives_thinking_apart_and_restores_it_unless_it_is_cleared(name, call, answer, sent_back, branches):
    async def talk(client):
        parameters = {"type": "object", "properties": {"a": {"type": "integer"}}}
        tools = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": parameters}}]
        message = (await ask(client, [ASKED], tools=tools)).message
        [made] = message.tool_calls
        assert (message.content, message.reasoning_content, made.function.arguments) == (None, "Hm.", '{"a": 4}')
        history = [
            ASKED,
            {"role": "assistant", "tool_calls": [made.model_dump()], **sent_back},
            {"role": "tool", "tool_call_id": made.id, "content": "7"},
        ]
        async with client.chat.completions.stream(model="any", messages=history, tools=tools) as stream:
            message = (await stream.get_final_completion()).choices[0].message
        assert (message.content, message.reasoning_content) == ("7", "So.")

    assert len(converse(talk, [call, answer], published(name)).samples) == branches


def test_endpoint_streams_what_it_would_answer_whole():
    async def talk(client):
        options = {"model": "any", "messages": [ASKED], "tools": TOOLS}
        async with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            streamed = await stream.get_final_completion()
        for result in (streamed, await client.chat.completions.create(**options)):
            [choice] = result.choices
            assert (choice.message.content, choice.finish_reason) == ("Both.", "tool_calls")
            assert [call.function.arguments for call in choice.message.tool_calls] == ['{"a": 1}', '{"a": 2}']
            assert result.usage.completion_tokens == len(reply) + 1

    reply = "Both." + hermes_call("add", a=1) + hermes_call("add", a=2)
    converse(talk, [reply] * 2)


def test_endpoint_gives_branches_for_a_rewritten_history():
    async def talk(client):
        more = {"role": "user", "content": "More."}
        first = (await ask(client, [ASKED])).message
        await ask(client, [ASKED, {"role": "assistant", "content": first.content + " I added this."}, more])
        await ask(client, [{"role": "user", "content": "A summary."}])
        await asyncio.gather(*(ask(client, [ASKED, first, more]) for _ in range(2)))

    result = converse(talk, ["hello", "b", "c", "d", "7"])

    assert [sample.response_length for sample in result.samples] == [2, 2, 6 + 2, 2]
    assert [sample.reward for sample in result.samples] == [1] * 4
    assert result.inputs[3] == result.inputs[4]
    assert len(result.scored) == 1


def test_endpoint_honours_stop_and_length_but_not_temperature(caplog):
    async def talk(client):
        stopped = await ask(client, [ASKED], stop="Seen:", temperature=0)
        assert (stopped.message.content, stopped.finish_reason) == ("hello ", "stop")
        cut = await ask(client, history := [ASKED, stopped.message, ASKED], max_tokens=2)
        assert (cut.message.content, cut.finish_reason) == ("he", "length")
        await ask(client, [*history, cut.message, ASKED])

    with caplog.at_level(logging.WARNING):
        result = converse(talk, ["hello Seen: more", "hello", "7"])

    assert len(result.samples) == 1
    assert result.engine.calls[0][0].sampling.temperature == 1
    assert "temperature has no effect" in caplog.text


def test_endpoint_refuses_what_it_cannot_do():
    def image(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    async def talk(client):
        for options, cause in [
            ({"n": 2}, "n: Input should be 1"),
            ({"tool_choice": "required"}, "tool_choice"),
            ({"response_format": {"type": "json_object"}}, "response_format"),
            ({"messages": []}, "messages"),
            ({"messages": image(f"{client.base_url}a.png")}, "nothing is fetched"),
            ({"messages": image("data:image/png;base64,AAAA")}, "reads only text"),
            ({"tools": TOOLS}, "Set --tool-call-parser"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                await ask(client, **{"messages": [ASKED]} | options)
        with pytest.raises(openai.NotFoundError, match="chat/completions"):
            await client.responses.create(model="any", input="Hi.")
        with pytest.raises(openai.AuthenticationError):
            await ask(client.with_options(api_key="another"), [ASKED])
        await ask(client, [ASKED])

    assert len(converse(talk, ["7"], TEMPLATES["chatml"].replace("tool_call>", "invoke>")).replies) == 1


def test_endpoint_refuses_a_request_or_a_conversation_past_its_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_AGENT_REQUEST_BYTES", limits.MIB)
    monkeypatch.setattr(limits, "MAX_PROMPT_CHARACTERS", 1000)

    async def talk(client):
        await ask(client, [ASKED])
        with pytest.raises(openai.APIStatusError, match=r"413.*limit of 1 MiB"):
            await ask(client, [{"role": "user", "content": "a" * limits.MIB}])
        with pytest.raises(openai.BadRequestError, match=r"limit of 1,000 characters"):
            await ask(client, [{"role": "user", "content": "a" * 1000}])

    assert converse(talk, ["7"]).samples[-1].status is Status.TRUNCATED


def test_command_output_past_its_limit_is_not_read(user_file):
    program = user_file("import os; open(os.environ['RELAX_OUTPUT_JSON'], 'w').truncate(2**24 + 1)")
    [sample] = Harness(agent_command=f"{PYTHON} {program}").run([]).samples

    assert "RELAX_OUTPUT_JSON is larger than the limit of 16 MiB" in sample.error


def test_command_outcomes_cost_one_sample_each_and_leave_no_process(user_file):
    question = "$(touch made); `touch made` ' \" é"
    command = f"{PYTHON} {user_file(PROGRAM)} 'two words' $HOME"
    harness = Harness(question=question, agent_command=command, n_samples_per_prompt=4, max_turns=2)
    samples = harness.run(lambda who, _: ["0.5", "fail", "much", "loop"][who]).samples
    good, failed, invalid, looping = {sample.trajectory_id: sample for sample in samples}.values()

    assert good.reward == 0.5
    assert (good.metadata["stdin"], good.metadata["argv"]) == (question, ["two words", "$HOME"])
    given = {"messages": [{"role": "user", "content": question}], "metadata": {"level": 3, "row": 1}}
    assert good.metadata["given"] == given
    assert not Path("made").exists()
    assert "exit code 1. Its last output: It all went wrong." in failed.error
    assert "RELAX_OUTPUT_JSON reward" in invalid.error
    assert (looping.status, looping.reward) == (Status.TRUNCATED, 0)
    assert not survivors()


def test_command_that_hangs_is_ended_with_its_children():
    [sample] = Harness(agent_command="sh -c 'sleep 600 & touch $!.pid; wait'", agent_timeout=0.5).run([]).samples

    assert "--agent-timeout" in sample.error
    assert not survivors()


def test_command_that_never_asks_the_model_is_an_error():
    [sample] = Harness(agent_command="true").run([]).samples

    assert sample.error.startswith("no turn")


def test_command_does_not_outlive_a_run_that_is_killed(user_file, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # A killed run leaves its episode's files.
    with subprocess.Popen([sys.executable, user_file(HANGING_RUN)]) as run:
        while not Path("hanging").exists():
            assert run.poll() is None
            time.sleep(0.05)
        for child in psutil.Process(run.pid).children():
            Path(f"{child.pid}.pid").touch()
        run.kill()

    assert not survivors()
