"""Routing replay in transformers alone, one sequence at a time, and samples that name their experts."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from relax_core import Prompt, Sample
from tiny_models import VOCAB_SIZE, load_reference, reference_log_probs

TEMPERATURE = 0.8
# Every other layer is dense, so a layer's place among those with experts is not its number.
SPARSE = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "norm_topk_prob": True}


def routed(model, tokens, forced=None, temperature=TEMPERATURE):
    """Log-probs under the `forced` experts, and the routers' own sorted choices, [tokens, layers, top k]."""
    own = []

    def force(index, gate, inputs, outputs):
        scores = (inputs[0] @ gate.weight.T).softmax(-1)
        chosen = scores.topk(gate.top_k).indices
        own.append(chosen.sort().values)
        if forced is not None:
            named = torch.tensor(forced[:, index]).long()
            chosen = torch.where(named < 0, chosen, named)
        weights = scores.gather(1, chosen)
        return outputs[0], weights / weights.sum(1, keepdim=True) if gate.norm_topk_prob else weights, chosen

    gates = [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "experts")]
    with ExitStack() as hooks:
        for index, gate in enumerate(gates):
            hooks.enter_context(gate.register_forward_hook(partial(force, index)))
        log_probs, _ = reference_log_probs(model, tokens, temperature)
    return log_probs, torch.stack(own, 1).numpy()


def replayed(folder, samples):
    """The trained tokens' log-probs, the gradient of minus their sum, and the share whose experts differ."""
    model, log_probs, differs = load_reference(folder), [], []
    for sample in samples:
        found, own = routed(model, sample.tokens, forced := sample.routed_experts)
        log_probs.append(found[sample.loss_mask[1:]])
        differing = ((np.sort(forced) != own) & (forced >= 0)).any((1, 2))
        differs.append(differing[:-1][sample.loss_mask[1:]])
    torch.cat(log_probs).sum().neg().backward()
    gradient = {name: parameter.grad for name, parameter in model.named_parameters()}
    return torch.cat(log_probs).detach().numpy(), gradient, np.concatenate(differs).mean()


def samples_with_experts(folder):
    """They share a prompt, but not all the same experts for it. Some tokens have random experts, and some none."""
    model, random, samples = load_reference(folder), np.random.default_rng(0), []
    prompt = Prompt(tokens=random.integers(2, VOCAB_SIZE, 11).tolist())
    for index, length in enumerate([9, 9, 14, 1, 21, 6]):
        sample = Sample.from_prompt(prompt, trajectory_id=index)
        tokens = samples[0].tokens[11:] if index == 1 else random.integers(2, VOCAB_SIZE, length)
        sample.append_sampled(tokens, np.zeros(length), np.zeros(length))
        with torch.no_grad():
            experts = routed(model, sample.tokens)[1].astype(np.int8)
        first = 4 if index in (1, 2) else 11
        for position in range(first, len(experts), 3):
            experts[position, random.integers(experts.shape[1])] = random.permutation(4)[:2]
        experts[first + 1 :: 5] = -1
        sample.routed_experts = experts
        samples.append(sample)
    return samples


def trained(log_probs, samples):
    return np.concatenate([own[sample.loss_mask] for own, sample in zip(log_probs, samples, strict=True)])


def assert_records_its_experts(trainer, folder, samples):
    """With none named, the trainer reports the experts that transformers chooses."""
    free = [Sample(**vars(sample) | {"routed_experts": None}) for sample in samples]
    log_probs, experts = trainer.log_probs_and_experts(free, TEMPERATURE)
    np.testing.assert_allclose(
        trained(log_probs, free), trained(trainer.log_probs(free, TEMPERATURE), free), atol=1e-5
    )
    model = load_reference(folder)
    for sample, found in zip(free, experts, strict=True):
        assert found.dtype == np.int8
        np.testing.assert_array_equal(found[:-1], routed(model, sample.tokens)[1][:-1])
        assert (found[-1] == -1).all()
