"""A plugin that makes an engine's process fail on cue. A cue is a file in the job's folder."""

import asyncio
import os
import signal
from pathlib import Path

from relax_backends import EmbeddedEngine

HERE = Path(__file__).parent
_update_weights, _generate = EmbeddedEngine.update_weights, EmbeddedEngine.generate


async def update_weights(self, version, tensors):
    if (cue := HERE / "die-in-sync").exists():
        cue.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    if (HERE / "stall-in-sync").exists():
        await asyncio.Event().wait()
    await _update_weights(self, version, tensors)


async def generate(self, request):
    if (cue := HERE / "poisoned-group").exists() and request.session.endswith("/" + cue.read_text()):
        await asyncio.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    return await _generate(self, request)


def note(name, cause):
    with (HERE / "unhealthy").open("a") as file:
        file.write(name + "\n")


async def slow_reward(sample):
    await asyncio.sleep(0.3)
    return sum(map(ord, sample.response)) % 97 / 97


async def stuck_reward(sample):
    await asyncio.Event().wait()


EmbeddedEngine.update_weights, EmbeddedEngine.generate = update_weights, generate
