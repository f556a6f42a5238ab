"""Real OpenEnv apps, each under a path of its own: python openenv_games.py PORT"""

import random
import sys
import time
from pathlib import Path
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, MCPEnvironment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

sys.path.append(str(Path(__file__).parents[3] / "examples"))
from openenv_guess import Guess, GuessingGame, Hint


class Faulty(GuessingGame):
    def step(self, action, **_):
        if action.text == "raise":
            raise KeyError("the game is broken")
        if action.text == "bug":
            return Hint(text=None)
        if action.text == "hang":
            time.sleep(600)
        return super().step(action)


class Unseeded(GuessingGame):
    def reset(self, **_):
        return Hint(text=str(random.random()))


class Move(Action):
    way: Literal["left", "right"]
    steps: int


class Place(Observation):
    position: int
    goal: int


class Walk(GuessingGame):
    def reset(self, **_):
        return Place(position=0, goal=2, metadata={"hidden": "from the model"})

    def step(self, action, **_):
        return Place(position=action.steps, goal=2, reward=0.5, done=True)


class Shop(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        server = FastMCP("shop")

        @server.tool
        def price(item: str) -> int:
            """What an item costs."""
            return {"pear": 6}[item]

        @server.tool
        def pay(amount: int) -> str:
            """Pay, and leave."""
            return "Thanks."

        super().__init__(server)

    def reset(self, **_):
        return Observation(metadata={"task": "Buy a pear."})

    async def step_async(self, action, **_):
        observation = await super().step_async(action)
        if getattr(action, "tool_name", None) == "pay":
            observation.done, observation.reward = True, float(action.arguments["amount"] == 6)
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError

    @property
    def state(self):
        return State()


app = FastAPI()
for path, (*kinds, sessions) in {
    "guess": (Faulty, Guess, Hint, 8),
    "two": (Faulty, Guess, Hint, 2),
    "one": (Faulty, Guess, Hint, 1),
    "unseeded": (Unseeded, Guess, Hint, 1),
    "walk": (Walk, Move, Place, 1),
    "shop": (Shop, CallToolAction, CallToolObservation, 2),
}.items():
    app.mount(f"/{path}", create_fastapi_app(*kinds, max_concurrent_envs=sessions))
# It drops a client that does not answer pings for a moment, as any server does after some seconds.
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical", ws_ping_interval=1, ws_ping_timeout=2)
