"""An OpenEnv server with a guessing game. Run it with a Python that has openenv: python openenv_guess.py PORT"""

import random
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    text: str


class Hint(Observation):
    text: str


class GuessingGame(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, most=9, **_):
        self.number = random.Random(seed).randint(1, most)
        return Hint(text=f"Guess my number, from 1 to {most}. Reply with one digit.")

    def step(self, action, **_):
        guess = int(next(filter(str.isdecimal, action.text), 0))
        if guess == self.number:
            return Hint(text="Right.", reward=1.0, done=True)
        return Hint(text="Higher." if guess < self.number else "Lower.", reward=-0.125)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(GuessingGame, Guess, Hint, max_concurrent_envs=64)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
