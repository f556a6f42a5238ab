"""The tools of a run: plain Python functions, and those of MCP servers."""

import asyncio
import logging
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import ConfigDict, ValidationError, validate_call

from relax_core import EpisodeError, InputError, import_function, run_now, suggest
from relax_rollout.agents.calculator import calculator
from relax_rollout.agents.config import AgentConfig, McpServer
from relax_rollout.agents.content import Content, as_content, text_of
from relax_rollout.agents.mcp_results import result_content
from relax_rollout.agents.tool_parsers import Call
from relax_rollout.rewards.outcome import Failure
from relax_rollout.rewards.pool import WorkerPool, WorkerTask
from relax_rollout.rewards.signature import describe, is_async
from relax_rollout.rewards.worker import awaited

if TYPE_CHECKING:
    from relax_rollout.agents.mcp_client import McpClient

logger = logging.getLogger(__name__)

_BUILT_IN = {"builtin:calculator": calculator}
_MAX_ERROR_LENGTH = 300
_FAILURES_UNTIL_BROKEN = 8
_DEFAULT_MCP_CALLS = 16


class Result(NamedTuple):
    """What the model reads after a call."""

    content: Content
    blame: Literal["call", "tool", "either"] | None = None
    """Whose fault a failure is. None for a call that succeeded."""

    @classmethod
    def error(cls, reason: object, blame: Literal["call", "tool", "either"] = "call") -> "Result":
        return cls(as_content(f"Error: {reason}"[:_MAX_ERROR_LENGTH]), blame)


class Toolbox:
    """An async tool runs on the event loop. Any other runs in a worker process, which can be killed if it hangs."""

    def __init__(self, config: AgentConfig) -> None:
        self.schemas: list[dict[str, Any]] = []
        self._tools: dict[str, Callable[..., Any] | WorkerTask] = {}
        self._timeout = config.tool_timeout
        self._pool = WorkerPool(config.tool_workers, config.tool_timeout)
        self._reported: set[str] = set()
        self._working: set[str] = set()
        self._failing: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        """Maps (tool, error) to the distinct calls that gave that error, for tools that have never worked."""
        for path in config.agent_tools:
            function = _import_tool(path)
            self.schemas.append(schema := _schema(function))
            if (name := schema["function"]["name"]) in self._tools:
                raise InputError(f"agent_tools has two functions called '{name}'.")
            in_worker = not is_async(function)
            self._tools[name] = WorkerTask(name, partial(_load, path)) if in_worker else _validated(function)
        self._servers: dict[str, McpClient] = {}
        """By the name of each of their tools."""
        for server in config.mcp_server_list:
            self._add_server(server, config.tool_workers or _DEFAULT_MCP_CALLS)

    async def call(self, call: Call, *, images: bool = True) -> Result:
        """A call that fails gives an error for the model to read. A broken tool raises `EpisodeError`.

        Unless the model reads `images`, those from an MCP server are left out.
        """
        name, arguments = call["name"], call["arguments"]
        outcome: Result | Failure
        if server := self._servers.get(name):
            content = result_content(given := await server.call(name, arguments), images=images)
            outcome = Result.error(text_of(content), "either") if given["is_error"] else Result(content)
        elif (tool := self._tools.get(name)) is None:
            return Result.error(f"there is no tool '{name}'. {suggest(name, [*self._tools, *self._servers])}")
        elif isinstance(tool, WorkerTask):
            outcome = await self._pool.run(tool, arguments)
        else:
            try:
                outcome = await asyncio.wait_for(_call_async(tool, arguments), self._timeout)
            except TimeoutError:
                outcome = Failure.timeout(name, self._timeout)
        result = Result.error(outcome.detail, "either") if isinstance(outcome, Failure) else outcome
        self._check_not_broken(name, arguments, result)
        if result.blame and name not in self._reported:
            self._reported.add(name)
            logger.warning("The tool %s failed. Later failures are only counted. %s", name, result.content)
        return result

    async def close(self) -> None:
        await asyncio.gather(self._pool.close(), *(server.close() for server in set(self._servers.values())))

    def _add_server(self, server: McpServer, concurrency: int) -> None:
        if not (find_spec("mcp") and find_spec("mcp_types")):  # The second came with version 2.
            raise InputError("mcp_servers needs version 2 of mcp. Install the `mcp` extra of relax-rollout.")
        from relax_rollout.agents.mcp_client import McpClient

        client = McpClient(server, self._timeout, concurrency)
        for schema in run_now(client.schemas()):
            if (name := schema["function"]["name"]) in (*self._tools, *self._servers):
                raise InputError(
                    f"There are two tools called '{name}'. Choose those of the {client.name} with `tools`."
                )
            self.schemas.append(schema)
            self._servers[name] = client

    def _check_not_broken(self, name: str, arguments: Mapping[str, Any], result: Result) -> None:
        """Fail the episode if the tool is broken. Scoring it would silently teach the model to avoid the tool."""
        error = str(result.content).removeprefix("Error: ")
        if result.blame == "tool":
            raise EpisodeError(f"tool: {name} has a bug. {error}")
        if not result.blame:
            self._working.add(name)
        elif result.blame == "either" and name not in self._working:
            tried = self._failing[name, error]
            tried.add(repr(arguments) if arguments else str(len(tried)))
            if len(tried) >= _FAILURES_UNTIL_BROKEN:
                remedy = "its error say why" if name in self._servers else "it raise ValueError"
                raise EpisodeError(
                    f"tool: {name} has never worked, and fails alike whatever it is given. {error}. If those calls "
                    f"are at fault, have {remedy}"
                )


def _import_tool(path: str) -> Any:
    if path.startswith("builtin:") and path not in _BUILT_IN:
        raise InputError(f"There is no built-in tool '{path}'. {suggest(path, _BUILT_IN)}")
    return _BUILT_IN.get(path) or import_function(path)


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        schema: dict[str, Any] = get_json_schema(function)
    except Exception as error:
        raise InputError(
            f"The tool {describe(function)} needs a type hint on each argument, and a docstring that describes "
            f"each under 'Args:'. {error}"
        ) from error
    schema["function"].pop("return", None)  # OpenAI's format, which models are trained on, has none.
    return schema


def _validated(function: Callable[..., Any]) -> Callable[..., Any]:
    return validate_call(config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))(function)


def _failed(error: BaseException) -> Result:
    if isinstance(error, ValidationError):
        return Result.error("; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()))
    # These errors are a bug in the tool, unless they come from code that it runs for the model with exec or eval.
    frames = traceback.extract_tb(error.__traceback__)
    runs_code = any(frame.name == "<module>" or frame.filename.startswith("<") for frame in frames)
    if isinstance(error, NameError | ImportError) and not runs_code:
        return Result.error(Failure.from_exception(error), "tool")
    return Result.error(f"{type(error).__name__}: {error}", "call" if isinstance(error, ValueError) else "either")


async def _call_async(tool: Callable[..., Any], arguments: Mapping[str, Any]) -> Result:
    try:
        return Result(as_content(await tool(**arguments)))
    except (Exception, SystemExit) as error:
        return _failed(error)


def _load(path: str) -> Callable[[Mapping[str, Any]], Result]:
    """Runs once in each worker."""
    tool = _validated(_import_tool(path))

    def run(arguments: Mapping[str, Any]) -> Result:
        try:
            return Result(as_content(awaited(tool(**arguments))))
        except (Exception, SystemExit) as error:
            return _failed(error)

    return run
