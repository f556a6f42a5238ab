"""GRPO teaches a policy of ten logits to answer with three sevens."""

import torch

from relax_core import AlgorithmConfig, Prompt, Sample, StepLoss, get_algorithm

GROUP_SIZE, LENGTH = 16, 3

torch.manual_seed(0)
config = AlgorithmConfig(advantage_estimator="grpo")
logits = torch.zeros(10, requires_grad=True)
optimizer = torch.optim.SGD([logits], lr=1.0)

for step in range(31):
    policy = torch.distributions.Categorical(logits=logits)
    responses = policy.sample((GROUP_SIZE, LENGTH))
    rewards = (responses == 7).double().mean(1)
    advantages = get_algorithm(config.advantage_estimator).advantage(rewards, config)

    samples = []
    for number, response in enumerate(responses):
        sample = Sample.from_prompt(Prompt(tokens=[0]), trajectory_id=number)
        sample.append_sampled(response.tolist(), policy.log_prob(response).tolist(), versions=[step] * LENGTH)
        sample.reward = float(rewards[number])
        sample.advantages = (sample.loss_mask * float(advantages[number])).astype("float32")
        samples.append(sample)

    loss = StepLoss(samples, config, temperature=1.0)
    tokens = torch.cat([torch.from_numpy(sample.tokens[sample.loss_mask]) for sample in loss.forwarded])
    value, diagnostics = loss(loss.forwarded, policy.log_prob(tokens), policy.entropy().expand(len(tokens)))
    optimizer.zero_grad()
    value.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step:2}: reward {rewards.mean():.2f}, entropy {diagnostics['entropy']:.2f}")
