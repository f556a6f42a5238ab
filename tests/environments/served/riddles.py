"""A real verifiers environment: endless tasks, a tool server, a user who answers back, and a reward that can fail."""

import asyncio
import itertools
import os
import time
from pathlib import Path

import verifiers.v1 as vf

__all__ = ["Riddles", "SecondChance"]


class Oracle(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def ask(self) -> str:
        """Ask the oracle."""
        return f"oracle {os.getpid()}"


class Riddle(vf.Task):
    @vf.reward
    async def solved(self, trace):
        print("This must not reach the trainer's connection.")
        if trace.last_reply == "raise":
            raise KeyError("the rubric is broken")
        if trace.last_reply == "wait":
            await asyncio.sleep(600)
        if trace.last_reply == "block":
            time.sleep(600)
        if trace.last_reply == "exit":
            os._exit(3)
        return float(trace.last_reply == "yes")


class RiddlesConfig(vf.TasksetConfig):
    with_oracle: bool = False


class Riddles(vf.Taskset[Riddle, RiddlesConfig]):
    INFINITE = True

    def load(self):
        return (Riddle(vf.TaskData(prompt=f"Riddle {n}.", system_prompt="Be wise.")) for n in itertools.count())

    @classmethod
    def toolsets(cls, config):
        return [Oracle(vf.SharedToolsetConfig())] if config.with_oracle else []


class SecondChance(vf.Env[vf.SingleAgentEnvConfig]):
    async def start(self):
        Path("pids").write_text(str(os.getpid()))

    async def run(self, task, agents):
        async with agents.agent.interaction(task) as interaction:
            segment = await interaction.turn()
            while not segment.terminated and segment.last_reply == "no":
                segment = await interaction.turn("Are you sure?")


if __name__ == "__main__":
    Oracle.run()
