"""The real roles and controller around an engine, a scorer and a trainer small enough to reason about."""

import asyncio
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from relax_core import Generation, JobConfig, Prompt, RoleContext, Status
from relax_core.controller import Controller, RunState, Schedule
from relax_core.embedded.bus import MemoryBus
from relax_core.embedded.runtime import EmbeddedRuntime
from relax_core.embedded.weights import InProcessSync
from relax_core.roles.advantages import Advantages
from relax_core.roles.table import ACTOR, ROLLOUT
from relax_core.service import Service

VOCABULARY = 4


class Prompts:
    def draw(self, index):
        return Prompt(tokens=[100 + index % 8], label=index % 8)


class FakeEngine:
    """Samples three tokens from one table of logits. `before(request)` is awaited first."""

    def __init__(self):
        self.logits, self.version, self.status = torch.zeros(VOCABULARY), 0, Status.COMPLETED
        self.before = lambda request: asyncio.sleep(0)
        self.requests, self.finished, self.open = [], {}, 0
        self.awake, self.closed = True, False

    async def generate(self, request):
        assert self.awake
        self.requests.append(request)
        self.open += 1
        try:
            await self.before(request)
        finally:
            self.open -= 1
        table = (self.logits / (request.sampling.temperature or 1)).log_softmax(0).numpy()
        tokens = (table + np.random.default_rng(request.seed).gumbel(size=(3, VOCABULARY))).argmax(1).tolist()
        self.finished[request.id] = Generation(
            tokens=tokens, log_probs=list(table[tokens]), versions=[self.version] * 3, text="hello", status=self.status
        )
        return self.finished[request.id]

    async def update_weights(self, version, tensors):
        self.version, self.logits = version, dict(tensors)["logits"].clone()

    async def sleep(self):
        self.awake = False

    async def wake(self):
        self.awake = True

    async def close(self):
        self.closed = True


class FakeScorer:
    """`reward(sample)` gives a number, or the text of an error."""

    def __init__(self, reward):
        self.reward, self.closed = reward, False

    async def score(self, group):
        samples = [await sample for sample in group]
        for sample in samples:
            if sample.status is not Status.FAILED:
                result = self.reward(sample)
                sample.reward, sample.error = (None, result) if isinstance(result, str) else (float(result), None)
        return samples

    async def close(self):
        self.closed = True


class FakeTrainer:
    """Plain gradient descent on the table of logits."""

    def __init__(self):
        self.logits, self.updates = torch.zeros(VOCABULARY, requires_grad=True), []

    def log_probs(self, samples, temperature):
        table = (self.logits.detach() / temperature).log_softmax(0).numpy()
        return [table[sample.tokens % VOCABULARY] * sample.loss_mask for sample in samples]

    def step(self, samples, loss):
        self.updates.append(samples)
        tokens = np.concatenate([sample.tokens[sample.loss_mask] for sample in samples])
        log_probs = (self.logits / loss.temperature).log_softmax(0)[tokens]
        value, diagnostics = loss(samples, log_probs, torch.zeros_like(log_probs))
        self.logits.data -= torch.autograd.grad(value, self.logits)[0]
        return {name: figure.item() for name, figure in {"loss": value, **diagnostics}.items()}

    def weights(self):
        return [("logits", self.logits.detach())]

    def save(self, directory):
        np.save(directory / "logits.npy", self.logits.detach().numpy())

    def load(self, directory):
        self.logits.data = torch.from_numpy(np.load(directory / "logits.npy"))


class FakeCritic(FakeTrainer):
    """One value, its first logit, for every token."""

    def values(self, samples):
        return [(self.logits[0].item() * sample.loss_mask).astype(np.float32) for sample in samples]

    def step(self, samples, loss):
        values = self.logits[0].expand(sum(sample.response_length for sample in samples))
        value, _ = loss(samples, values, torch.zeros_like(values))
        self.logits.data -= 0.25 * torch.autograd.grad(value, self.logits)[0]
        return {"loss": value.item()}


class FakeModels(InProcessSync):
    """Each start of the critic gets untrained weights, as a new process would."""

    def __init__(self, run):
        super().__init__()
        self._run = run

    def trainer(self):
        return self._run.trainer

    def critic(self):
        self._run.critic.logits.data = torch.zeros(VOCABULARY)
        return self._run.critic

    def frozen(self, role):
        return FakeTrainer()

    async def publish(self, version):
        await super().publish(version, self._run.trainer.weights)

    def sleep(self):
        pass

    wake = sleep


class Run:
    """A wired run that is its own recorder. Its roles come from the table."""

    def __init__(
        self,
        folder=None,
        *,
        reward=lambda s: s.trajectory_id,
        group_filter=None,
        evals=0,
        pacing=None,
        health=None,
        **settings,
    ):
        settings = {"rollout_batch_size": 2, "n_samples_per_prompt": 2} | settings
        # Unvalidated, because the tests ask for staleness in one process.
        self.config = config = JobConfig.model_construct(**settings)
        assert settings.keys() <= JobConfig.model_fields.keys()
        self.folder, self.stop, self.save_at = folder, False, ()
        self.rows, self.groups, self.saved = {}, {}, []
        self.engine, self.scorer, self.trainer, self.bus = FakeEngine(), FakeScorer(reward), FakeTrainer(), MemoryBus()
        self.critic, models, runtime = FakeCritic(), FakeModels(self), EmbeddedRuntime()
        models.subscribe("rollout", self.engine)
        task = SimpleNamespace(
            prompts=Prompts(),
            eval_sets={"heldout": [Prompt(tokens=[9], source="eval")] * evals} if evals else {},
            rewards=self.scorer,
            group_filter=group_filter,
            agent=None,
            connect=lambda runtime: None,
        )
        context = RoleContext(
            config=config,
            steps=0,
            bus=self.bus,
            runtime=runtime,
            models=models,
            task=lambda: task,
            engine=lambda: self.engine,
        )
        self.rollout = ROLLOUT.build(context)

        def build(role):
            if role is ACTOR:
                self.trainer.logits.data = torch.zeros(VOCABULARY)
            return self.rollout if role is ROLLOUT else role.build(context)

        services = {role: Service(role.name, partial(build, role), runtime) for role in config.roles}
        self.services = {role.name: service for role, service in services.items()}
        self.controller = Controller(services, self.bus, config, lambda: self.stop, pacing=pacing, health=health)

    def train(self, steps, resume=None, **schedule):
        async def job():
            async with asyncio.timeout(60), self.controller.running():
                if resume:
                    await self.controller.restore(resume, self.folder / str(resume.step))
                return await self.controller.train(resume or RunState(), Schedule(steps=steps, **schedule), self)

        return asyncio.run(job())

    def stop_during(self, group_id):
        """Ask for a stop while that group generates, and never finish it."""

        async def before(request):
            if group_of(request) == group_id:
                self.stop = True
                await asyncio.Event().wait()

        self.engine.before = before

    def record(self, step, metrics, groups):
        self.rows[step], self.groups[step] = metrics, groups

    def wants_checkpoint(self, step):
        return step in self.save_at

    @contextmanager
    def checkpoint(self, state):
        assert state.step in self.rows
        (self.folder / str(state.step)).mkdir()
        yield self.folder / str(state.step)
        self.saved.append(state)

    def rewind(self):
        return (self.saved[-1], self.folder / str(self.saved[-1].step)) if self.saved else (RunState(), None)


def advantages_role(bus, **settings):
    # Unvalidated, so that only the given settings apply, and not the algorithm's defaults.
    return Advantages(SimpleNamespace(config=JobConfig.model_construct(**settings), bus=bus))


def group_of(request):
    return int(request.id.split("/")[-2])
