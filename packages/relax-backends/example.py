"""GRPO teaches a tiny random Llama to answer in digits. The engine and the trainer share its weights."""

import asyncio
from tempfile import TemporaryDirectory

import torch
from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

from relax_backends import (
    EmbeddedEngine,
    EngineConfig,
    ModelConfig,
    ModelSpec,
    Policy,
    TorchTrainer,
    TrainerConfig,
    inspect_model,
)
from relax_core import AlgorithmConfig, Prompt, Request, Sample, SamplingParams, StepLoss, group_advantage

GROUP_SIZE, LENGTH = 32, 6


def save_tiny_model(folder: str) -> None:
    torch.manual_seed(0)
    tokenizer = ByT5Tokenizer(extra_ids=0)  # A token a byte, which needs no files.
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig.from_dict({"vocab_size": len(tokenizer), **sizes})).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


async def train(spec: ModelSpec) -> None:
    policy, algorithm = Policy(spec, trainable=True), AlgorithmConfig()
    engine, trainer = EmbeddedEngine(policy, EngineConfig()), TorchTrainer(policy, TrainerConfig(lr=0.02))
    prompt = Prompt(tokens=spec.tokenizer.encode("Count: ", add_special_tokens=False))
    sampling = SamplingParams(max_new_tokens=LENGTH)
    for step in range(21):
        seeds = range(step * GROUP_SIZE, (step + 1) * GROUP_SIZE)
        requests = [Request(id=str(seed), tokens=prompt.tokens, sampling=sampling, seed=seed) for seed in seeds]
        replies = await asyncio.gather(*map(engine.generate, requests))
        rewards = torch.tensor([sum(map(str.isdecimal, reply.text)) / LENGTH for reply in replies])

        samples = []
        for number, advantage in enumerate(group_advantage(rewards, algorithm).numpy()):
            sample, reply = Sample.from_prompt(prompt, trajectory_id=number), replies[number]
            sample.append_sampled(reply.tokens, reply.log_probs, reply.versions)
            sample.reward, sample.advantages = float(rewards[number]), sample.loss_mask * advantage
            samples.append(sample)

        loss = StepLoss(samples, algorithm, temperature=sampling.temperature)
        trainer.step(loss.forwarded, loss)
        await engine.update_weights(step + 1, trainer.weights())
        if step % 5 == 0:
            print(f"step {step:2}: {rewards.mean():4.0%} digits, such as {replies[0].text!a}")
    await engine.close()


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        save_tiny_model(folder)
        asyncio.run(train(inspect_model(ModelConfig(hf_checkpoint=folder))))
