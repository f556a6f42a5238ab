"""A plugin that makes a process fail on cue. A cue is a file in the job's folder."""

import asyncio
import os
import signal
import threading
from pathlib import Path

import torch.distributed

from relax_backends import EmbeddedEngine
from relax_core.device import on_device
from relax_core.roles.actor import Actor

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


def stuck_in_a_kernel():
    threading.Event().wait()


async def publish(self, version, _publish=Actor.publish):
    if (HERE / "stall-in-rank-1").exists() and torch.distributed.get_rank() == 1:
        await on_device(stuck_in_a_kernel)
    await _publish(self, version)


def note(name, cause):
    with (HERE / "unhealthy").open("a") as file:
        file.write(name + "\n")


async def slow_reward(sample):
    await asyncio.sleep(0.3)
    return sum(map(ord, sample.response)) % 97 / 97


async def stuck_reward(sample):
    await asyncio.Event().wait()


EmbeddedEngine.update_weights, EmbeddedEngine.generate = update_weights, generate
Actor.publish = publish
