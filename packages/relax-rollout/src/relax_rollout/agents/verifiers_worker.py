"""The process that runs a `verifiers` environment. It imports nothing of ours, since its Python may lack our packages.

Each line of its input and output is a JSON object. The first request has the settings, and asks for the tasks or for
episodes to be served.
"""

import argparse
import asyncio
import hashlib
import inspect
import json
import os
import socket
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from importlib.metadata import version
from itertools import islice
from types import ModuleType
from typing import Any

_Json = dict[str, Any]
_Send = Callable[[_Json], None]

_KEY_VARIABLE = "RELAX_ENDPOINT_API_KEY"  # verifiers hides variables with such names from the programs that it starts.
_CHAT = "relax_chat"
_HELD_OUT = 200
_LABELS = ("idx", "id", "name")  # They differ between two draws of one task.
_ENDLESS_TASKS = 10_000
_HEARTBEAT_SECONDS = 0.5
_MAX_REQUEST_BYTES = 2**30


class SettingsError(Exception):
    pass


def register_chat_harness() -> None:
    """verifiers' `null` harness, with its loop in this process. Its own starts a program for each turn."""
    import verifiers.v1 as vf
    from verifiers.v1.dialects.chat import message_to_wire
    from verifiers.v1.harnesses.null import NullHarness
    from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE

    program: Any = ModuleType(_CHAT)
    exec(CHAT_PROGRAM_SOURCE, vars(program))
    shared = program.AsyncOpenAI(base_url="http://127.0.0.1", api_key="unset", timeout=None)

    class ChatHarness(NullHarness):  # type: ignore[misc]
        async def setup(self, runtime: Any) -> None:
            pass

        async def launch(
            self,
            ctx: Any,
            trace: Any,
            runtime: Any,
            endpoint: str,
            secret: str,
            mcp_urls: dict[str, str],
            data: Any,
            tool_interception_url: str | None = None,
        ) -> Any:
            system, prompt = self.resolve_prompt(data)
            messages = [{"role": "system", "content": system}] if system else []
            given = [vf.UserMessage(content=prompt)] if isinstance(prompt, str) else prompt or []
            messages += map(message_to_wire, given)
            servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
            options = argparse.Namespace(
                api_key=secret, tool_interception_url=tool_interception_url, bash=False, edit=False, search=False
            )
            try:
                async with AsyncExitStack() as stack:
                    tools, dispatch, connections = await program.connect_mcp({"mcpServers": servers}, stack)
                    client = shared.with_options(base_url=endpoint, api_key=secret)
                    compactor = program.Compactor(client, ctx.model, tools, False, None)
                    gate = tool_interception_url and await stack.enter_async_context(program.httpx.AsyncClient())
                    await program.run_chat_loop(options, compactor, messages, dispatch, connections, gate)
            except (Exception, SystemExit) as error:
                return vf.ProgramResult(exit_code=1, stdout="", stderr=f"{type(error).__name__}: {error}")
            return vf.ProgramResult(exit_code=0, stdout="", stderr="")

    program.ChatHarness, program.__all__ = ChatHarness, ["ChatHarness"]
    sys.modules[_CHAT] = program


def uses_runtime(task: Any, base: Any) -> bool:
    """Whether a task's own methods, such as a reward that runs tests, are given a place to run programs."""
    methods = inspect.getmembers(task, inspect.isfunction)
    own = (method for name, method in methods if method is not getattr(base, name, None))
    return task.NEEDS_CONTAINER or any("runtime" in inspect.signature(method).parameters for method in own)


def load_environment(name: str, options: _Json, taskset_changes: _Json) -> tuple[Any, str]:
    """The environment, on this machine unless `options` say otherwise, and the name of the agent to train."""
    import verifiers.v1 as vf
    from verifiers.v1.configs.agent import agent_config_fields

    taskset = {**options.get("taskset", {}), **taskset_changes, "id": name}
    config = vf.resolve_env_config(json.loads(json.dumps({**options, "taskset": taskset})))
    agents = agent_config_fields(config)
    trained = [role for role, agent in agents.items() if agent.client is None]
    if len(trained) != 1 or agents[trained[0]].model:
        raise SettingsError(
            f"One agent is trained, and this environment has {', '.join(agents)}. In verifiers_options, give each of "
            "the others a `client` and a `model`, and that one neither."
        )
    for role, agent in agents.items():
        # verifiers' defaults are a shell for the model, in its vendor's sandbox.
        harness, runtime = agent.harness or vf.default_agent_harness(name), agent.runtime
        if agent.harness is None and harness.id == "bash" and not vf.task_type(name).NEEDS_CONTAINER:
            harness = vf.harness_config_type("null")(id="null")
        if "runtime" not in options.get(role, {}) and runtime.type == "prime":
            runtime = vf.SubprocessConfig()
            if vf.load_harness(harness).EXECUTES_CODE or uses_runtime(vf.task_type(name), vf.Task):
                where = json.dumps({role: {"runtime": {"type": "docker"}}})
                raise SettingsError(f"It may run the model's code. Say where, as in --verifiers-options '{where}'.")
        if harness.id == "null" and runtime.type == "subprocess":
            harness = harness.model_copy(update={"id": _CHAT})
        config = config.model_copy(update={role: agent.model_copy(update={"harness": harness, "runtime": runtime})})
    return vf.load_environment(config), trained[0]


def list_tasks(settings: _Json) -> tuple[dict[str, list[_Json]], int]:
    """Without options for evaluation, some tasks are held out. They are the same in every run."""

    def tasks_of(changes: _Json, most: int) -> list[_Json]:
        taskset = load_environment(settings["name"], settings["options"], changes)[0].taskset
        return [
            {"key": task.hash, "data": task.data.model_dump(mode="json"), "text": task.data.prompt_text}
            for task in islice(taskset, None if taskset.bounded else most)
        ]

    tasks = tasks_of({}, _ENDLESS_TASKS + _HELD_OUT)
    return split_tasks(tasks, tasks_of(settings["eval_options"], _HELD_OUT) if settings["eval_options"] else None)


def split_tasks(tasks: list[_Json], given: list[_Json] | None) -> tuple[dict[str, list[_Json]], int]:
    """Distinct tasks by split, and how many were dropped from training because they are among the `given` held out."""

    def by_content(listed: list[_Json], ignored: tuple[str, ...]) -> dict[bytes, _Json]:
        found: dict[bytes, _Json] = {}
        for task in listed:
            content = {name: value for name, value in task["data"].items() if name not in ignored}
            found.setdefault(hashlib.sha256(json.dumps(content, sort_keys=True).encode()).digest(), task)
        return found

    # Tasks that differ in nothing else are made from these labels, as from a seed.
    ignored = _LABELS if len(by_content(tasks, _LABELS)) > 1 else ()
    if given is not None and not ignored:
        return {"train": tasks, "heldout": given}, 0  # The options go into making them too, so none can be compared.
    distinct = by_content(tasks, ignored)
    if given is None:
        chosen = set(sorted(distinct)[: min(_HELD_OUT, len(distinct) // 10)])
        held_out = {content: task for content, task in distinct.items() if content in chosen}
    else:
        held_out = by_content(given, ignored)
    train = [task for content, task in distinct.items() if content not in held_out]
    if tasks and not train:
        raise SettingsError("Every training task is also held out. Choose other tasks in verifiers_eval_options.")
    return {"train": train, "heldout": list(held_out.values())}, 0 if given is None else len(distinct) - len(train)


async def play(environment: Any, trained: str, request: _Json, task_config: Any) -> _Json:
    import verifiers.v1 as vf

    kind = type(environment.taskset).task_type()
    task = kind(kind.data_type().model_validate(request["data"]), task_config)
    # verifiers keeps a client for each config that it has seen, so episodes share one and differ in the model's name.
    client = vf.EvalClientConfig(base_url=request["url"], api_key_var=_KEY_VARIABLE)
    started: list[Any] = []
    episode = await environment.run_episode(task, vf.ModelContext(request["key"], client), on_trace=started.append)
    if not episode.ok:
        errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
        return {"error": f"{errors[0].type}: {errors[0].message}" if errors else "the episode failed"}
    traces = [trace for trace in episode.traces if trace.agent.name == trained]
    if len(traces) != 1 or sum(trace.agent.name == trained for trace in started) > 1:
        return {"error": f"an episode must run the agent '{trained}' exactly once, with no retries"}
    [trace] = traces
    if unscored := [name for name, reward in trace.rewards.items() if reward is None]:
        return {"error": f"the reward {unscored[0]} did not finish"}
    return {
        "reward": trace.reward if trace.rewards else None,
        "parts": {name: reward.score for name, reward in trace.rewards.items()},
        "metrics": {name: value for name, value in trace.metrics.items() if value is not None},
        "truncated": trace.is_truncated,
    }


async def serve(settings: _Json, requests: asyncio.StreamReader, send: _Send) -> None:
    os.environ[_KEY_VARIABLE] = settings["shared_key"]
    environment, trained = load_environment(settings["name"], settings["options"], {})
    held_out = load_environment(settings["name"], settings["options"], settings["eval_options"])[0]
    playing: dict[str, asyncio.Task[None]] = {}

    async def answer(request: _Json) -> None:
        task_config = (held_out if request["held_out"] else environment).config.taskset.task
        try:
            result = await play(environment, trained, request, task_config)
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        finally:
            del playing[request["key"]]
        send({"key": request["key"], **result})

    async def beat() -> None:
        while True:
            send({})
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async with environment.serving():
        heartbeat = asyncio.create_task(beat())
        with suppress(ConnectionError):
            while line := await requests.readline():
                if "data" in (request := json.loads(line)):
                    playing[request["key"]] = asyncio.create_task(answer(request))
                elif task := playing.get(request["key"]):
                    task.cancel()
        for task in (tasks := [heartbeat, *playing.values()]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def check_installed() -> None:
    try:
        found = version("verifiers")
    except ImportError:
        found = None
    if not (found or "").startswith("0.4."):
        raise SettingsError(
            f"It needs verifiers 0.4, and {sys.executable} has {found or 'none'}. Install 'verifiers>=0.4,<0.5' in an "
            "environment of its own, and name that with --verifiers-python."
        )


async def main() -> None:
    requests, writer = await asyncio.open_connection(sock=socket.socket(fileno=os.dup(0)), limit=_MAX_REQUEST_BYTES)
    # What the environment prints or reads must stay off the connection.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def send(message: _Json) -> None:
        writer.write(f"{json.dumps(message)}\n".encode())

    settings = json.loads(await requests.readline())
    try:
        check_installed()
        register_chat_harness()
        if "shared_key" in settings:
            await serve(settings, requests, send)
        else:
            splits, overlap = list_tasks(settings)
            for split, tasks in splits.items():
                for task in tasks:
                    send({"split": split, **task})
            send({"done": True, "overlap": overlap})
    except Exception as error:
        send({"failure": str(error) if isinstance(error, SettingsError) else f"{type(error).__name__}: {error}"})
    writer.close()
    with suppress(ConnectionError):
        await writer.wait_closed()


if __name__ == "__main__":
    asyncio.run(main())
