"""A role and a backend from outside the repository: each is one module with one registration."""

import json
from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused, column
from relax_backends import ROLLOUT_BACKENDS, TRAIN_BACKENDS
from relax_core import ROLES, InputError, StageRole, register_role

ROLE = """
import json

from relax_core import LearnerRole, register_role


class TokenCounter:
    def __init__(self, context):
        self.context, self.total = context, 0

    async def process(self, step):
        groups = await self.context.read_step("counter", step)
        self.seen = sum(int((sample.ref_log_probs < 0).sum()) for group in groups for sample in group.samples)

    async def learn(self, step):
        self.total += self.seen
        return {"counter/total": self.total}

    async def save(self, directory):
        (directory / "counter.json").write_text(json.dumps(self.total))

    async def load(self, directory):
        self.total = json.loads((directory / "counter.json").read_text())


register_role(LearnerRole(name="counter", build=TokenCounter, reads=lambda config: ["ref_log_probs"], has_model=False))
"""

ENGINE = """
from relax_backends import RolloutBackend, register_backend
from relax_core import Generation, Status


class Parrot:
    version = 0

    async def generate(self, request):
        tokens = list(request.tokens[: 1 + request.seed % 2])
        count = len(tokens)
        return Generation(
            tokens=tokens, log_probs=[-1.0] * count, versions=[self.version] * count, text="7" * count,
            status=Status.COMPLETED,
        )

    async def update_weights(self, version, tensors):
        self.version = version

    async def sleep(self):
        pass

    wake = close = sleep


class ParrotBackend(RolloutBackend):
    name = "parrot"

    def open(self, config, spec, context):
        return Parrot()


register_backend(ParrotBackend())
"""

TRAINER = """
from relax_backends import TorchTrainer, TrainBackend, register_backend


class Counting(TorchTrainer):
    def step(self, samples, loss):
        return super().step(samples, loss) | {"samples": len(samples)}


class CountingBackend(TrainBackend):
    name = "counting"

    def open(self, config, spec, *, ranks, updates, policy):
        return Counting(policy(), config, updates)


register_backend(CountingBackend())
"""


@pytest.fixture(autouse=True)
def own_registries():
    before = [(registry, dict(registry)) for registry in (ROLES, TRAIN_BACKENDS, ROLLOUT_BACKENDS)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


def test_a_role_from_outside_gets_the_fields_that_it_reads_and_is_resumed(job):
    Path("counter.py").write_text(ROLE)
    outcome = job.run("--plugins counter.py --save run")
    assert "Roles: rollout, reference, advantages, counter, actor" in outcome.log
    job.load("run --num-rollout 3")
    tokens = column("run", "rollout/response_tokens")
    assert column("run", "counter/total") == {1: tokens[1], 2: tokens[1] + tokens[2], 3: sum(tokens.values())}


def test_a_role_from_outside_can_have_processes_of_its_own(job):
    pytest.importorskip("ray")
    Path("counter.py").write_text(ROLE)
    resource = json.dumps({"actor": [1, 0], "rollout": [1, 0], "counter": [1, 0]}, separators=",:")
    assert "1 counter on CPU" in job.run(f"--plugins counter.py --fully-async --resource {resource} --dry-run").out


def test_a_role_that_reads_an_unknown_field_is_refused(job):
    Path("counter.py").write_text(ROLE.replace('["ref_log_probs"]', '["advantage"]'))
    assert_refused(job.attempt("--plugins counter.py"), "counter reads 'advantage'", "Did you mean 'advantages'")


def test_a_role_cannot_write_a_field_that_another_writes():
    with pytest.raises(InputError, match="reference already writes"):
        register_role(StageRole(name="second", build=id, writes=("ref_log_probs",)))


def test_an_engine_from_outside_generates_the_samples(job):
    Path("parrot.py").write_text(ENGINE)
    job.run("--plugins parrot.py --rollout-backend parrot --custom-rm-path my_rewards.py:digits --save run")
    assert column("run", "rollout/reward") == {1: 1, 2: 1}
    assert_refused(job.attempt("--rollout-backend parot"), "no backend 'parot'", "Did you mean 'parrot'")


def test_a_trainer_from_outside_takes_the_steps(job):
    Path("counting.py").write_text(TRAINER)
    job.run("--plugins counting.py --train-backend counting --save mine")
    job.run("--save usual")
    assert column("mine", "train/samples") == column("usual", "train/samples_forwarded")
    assert column("mine", "train/grad_norm") == column("usual", "train/grad_norm")
