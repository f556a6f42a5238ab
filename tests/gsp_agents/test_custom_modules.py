import numpy as np
import torch
from torch import nn

from gsp_agents import Actor, Head, Learner, Parts, TrainingLoop, Update


class Linear(Head):
    def __init__(self, inputs, actions):
        super().__init__()
        self.values = nn.Linear(inputs, actions)

    def forward(self, inputs, memory):
        return self.values(inputs).argmax(dim=1), memory


class Noisy(Learner):
    def __init__(self, config, inputs, spec, device):
        super().__init__(device)
        self.head = Linear(inputs, spec.action_count)
        self.adam = torch.optim.Adam(self.head.parameters(), 0.01)

    def update(self, batch, number, lr_share=1.0):
        errors = self.head.values(torch.tensor(batch.observation))[:, 0] - torch.randn(len(batch.index))
        self.adam.zero_grad()
        errors.square().mean().backward()
        self.adam.step()
        return Update({}, errors.detach())


def regularised(steps, heard, outputs):
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(steps * heard), nn.Dropout(), nn.Linear(steps * heard, outputs))


def loop_with(parts, settings, environment):
    return TrainingLoop(Actor(settings | {"gsp": True, "gsp_message": "drive"}, environment.spec, parts), environment)


def test_custom_modules_resume_exactly_with_a_torch_optimizer_and_random_draws(small, transport, tmp_path):
    first, second = (loop_with(Parts(learner=Noisy, predictor=regularised), small, transport()) for _ in range(2))
    callers = torch.get_rng_state()
    first.run(30)
    first.save(tmp_path / "loop")
    first.actor.save(tmp_path / "actor")
    second.restore(tmp_path / "loop")
    second.actor.restore(tmp_path / "actor")
    for loop in (first, second):
        loop.run(45)
    torch.testing.assert_close(second.actor.policy.state_dict(), first.actor.policy.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), callers)


def test_custom_modules_predictor_is_in_training_mode_only_for_its_updates(small, transport):
    actor = (loop := loop_with(Parts(predictor=regularised), small, transport())).actor
    loop.run(30)
    assert actor.policy.predictor.module[1].num_batches_tracked == actor.updates > 0
    environment, together, alone = transport(), actor.team(), actor.team()
    environment.reset(0)
    step = environment.receive()
    together(step)
    alone(step.rows([0]))
    np.testing.assert_allclose(alone.predictions[0], together.predictions[0], atol=1e-6)
