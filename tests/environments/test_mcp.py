import json
import subprocess
import sys
from pathlib import Path

import pytest

from agent_runs import Harness, hermes_call
from end_to_end.jobs import assert_refused, column, contents
from library_servers import SERVED, free_port, has_ended, serving, wait_until
from relax_core import AgentLostError, InputError
from relax_rollout import AgentConfig
from relax_rollout.agents.toolbox import Toolbox
from runkit import read_samples
from tiny_multimodal import tiny_multimodal

COMMAND = f"{sys.executable} {SERVED / 'mcp_tools.py'}"
KEY = "open-sesame-42"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(sys.executable, SERVED / "mcp_tools.py", folder=tmp_path_factory.mktemp("mcp")) as process:
        process.settings = {"url": f"{process.url}/mcp", "headers": {"X-Shop": KEY}}
        yield process


def results(sample):
    return [turn["content"] for turn in sample.turns if turn["role"] == "tool"]


def test_mcp_tools_over_stdio_work_beside_functions():
    harness = Harness(
        mcp_servers=[{"command": COMMAND, "env": {"PEAR_PRICE": "7"}}], agent_tools=["builtin:calculator"]
    )
    asked = [("price", {"item": "fig"}), ("price", {}), ("photo", {}), ("calculator", {"expression": "2*3"})]
    calls = [hermes_call(name, **arguments) for name, arguments in [*asked, ("price", {"item": "pear"})]]
    result = harness.run(["".join(calls), "It is 7."])
    result.assert_trains_what_was_sampled()
    [sample] = result.samples
    refused, invalid, *rest = results(sample)
    assert refused.startswith("Error:")
    assert refused.endswith("we have no fig")
    assert "Field required" in invalid
    assert rest == ["Here:\n[image left out]", "6", "7"]
    assert (sample.reward, result.metrics["rollout/tool_errors"]) == (1, 2)
    assert all(map(has_ended, Path("pids").read_text().split()))


def test_mcp_server_that_crashes_is_started_again_until_it_cannot_be():
    calls = [hermes_call("misbehave", how="exit"), hermes_call("price", item="pear")]
    harness = Harness(mcp_servers=COMMAND, n_samples_per_prompt=2, tool_workers=1, lockstep=True)
    crashed, fine = harness.run(lambda trajectory, turn: "7" if turn else calls[trajectory]).samples
    assert crashed.reward is None
    assert "exit code 3. Its last output: out of pears" in crashed.error
    assert (fine.reward, results(fine)) == (1, ["6"])

    Path("closed").touch()
    with pytest.raises(AgentLostError, match="The shop is closed"):
        harness.run(calls[1:])
    with pytest.raises(InputError, match=r"does not answer.*The shop is closed"):
        Harness(mcp_servers=COMMAND)


def test_mcp_server_that_hangs_does_not_outlive_a_killed_trainer():
    program = f"""
import asyncio
from relax_rollout.agents.config import McpServer
from relax_rollout.agents.mcp_client import McpClient
asyncio.run(McpClient(McpServer(command={COMMAND!r}), 600, 1).call("misbehave", {{"how": "block"}}))"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path.cwd()) as trainer:
        wait_until(lambda: Path("blocked").exists() or trainer.poll() is not None)
        trainer.kill()
    wait_until(lambda: has_ended(Path("pids").read_text()))


def test_mcp_images_reach_a_model_that_reads_them(server, job):
    # A random model writes no call, so this parser finds one in every reply.
    Path("calls.py").write_text("""
import json, re

def parse(text):
    written = re.search("<tool_call>(.*)</tool_call>", text, re.DOTALL)
    return ("", [json.loads(written[1])]) if written else (text, [{"name": "photo", "arguments": {}}])
""")
    servers = json.dumps([server.settings | {"tools": ["photo"]}], separators=",:")
    job.run(
        f"--hf-checkpoint {tiny_multimodal('qwen3_vl')} --apply-chat-template --tool-call-parser calls.py:parse "
        f"--mcp-servers {servers} --max-turns 2 --rollout-max-response-len 200 --rollout-stop a e i o u 1 2 3 "
        "--num-rollout 1 --save run"
    )
    seen = {turn["content"] for row in read_samples("run", 1) for turn in row["turns"] if turn["role"] == "tool"}
    assert seen == {"Here:<image>"}
    assert column("run", "train/logprob_gap")[1] < 1e-4


def test_mcp_servers_join_a_files_tools_and_replace_its_other_agent():
    assert "agent_tools" not in AgentConfig.superseded({"agent_tools": ["a.b"]}, {"mcp_servers": "c"})
    assert "agent_env" in AgentConfig.superseded({"agent_env": "a.B"}, {"mcp_servers": "c"})


def test_mcp_call_that_times_out_costs_only_its_episode(server):
    calls = [hermes_call("misbehave", how="wait"), hermes_call("price", item="pear")]
    harness = Harness(mcp_servers=[server.settings], n_samples_per_prompt=2, tool_timeout=3)
    hung, fine = harness.run(lambda trajectory, turn: "7" if turn else calls[trajectory]).samples
    assert (hung.reward, fine.reward) == (None, 1)
    assert "no answer in 3 s" in hung.error


def test_mcp_tools_can_be_chosen(server):
    chosen = server.settings | {"tools": ["price"]}
    assert [tool["function"]["name"] for tool in Toolbox(AgentConfig(mcp_servers=[chosen])).schemas] == ["price"]
    with pytest.raises(InputError, match="two tools called 'price'"):
        Toolbox(AgentConfig(mcp_servers=[chosen, server.settings]))
    with pytest.raises(InputError, match="Did you mean 'price'"):
        Toolbox(AgentConfig(mcp_servers=[server.settings | {"tools": ["prize"]}]))


def test_mcp_secrets_are_sent_and_not_stored(server, job, monkeypatch):
    monkeypatch.setenv("SHOP_WORD", KEY)
    headers = {"X-Shop": "${SHOP_WORD}", "Authorization": "hunter2hunter2"}
    servers = [{"url": f"{server.url}/mcp?token=swordfish99", "headers": headers, "tools": ["price"]}]
    outcome = job.run(f"--apply-chat-template --save run --mcp-servers {json.dumps(servers, separators=',:')}")
    written = b"".join([*contents("run").values(), outcome.log.encode()])
    assert b"${SHOP_WORD}" in written
    assert not [secret for secret in (KEY, "hunter2", "swordfish") if secret.encode() in written]
    assert_refused(job.command("--load run --num-rollout 3"), "MCP_SERVERS_0_HEADERS_AUTHORIZATION")


def test_mcp_mistakes_are_refused(server, job, monkeypatch):
    assert_refused(job.attempt(f"--mcp-servers {server.url}/mcp"), "does not answer", "HTTP 401")
    assert_refused(job.attempt(f"--mcp-servers http://127.0.0.1:{free_port()}/mcp"), "does not answer")
    assert_refused(job.attempt("--mcp-servers no-such-program"), "No such file")
    assert_refused(job.attempt("--mcp-servers a --agent-env b.py:C"), "each define the agent")
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert_refused(job.attempt("--mcp-servers a"), "Install the `mcp` extra")


def test_mcp_server_that_dies_stops_the_run(server):
    """It kills the module's server, and so comes last."""
    harness = Harness(mcp_servers=[server.settings])
    with pytest.raises(AgentLostError, match=f"The MCP server {server.url} was lost"):
        harness.run([hermes_call("price", item="pear"), hermes_call("misbehave", how="exit")])
