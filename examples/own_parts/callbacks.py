"""train-swarm --callbacks examples/own_parts/callbacks.py:weights examples/own_parts/callbacks.py:good_enough"""

import torch


def weights(actor, metrics, folder):
    """Adds a curve."""
    flat = torch.nn.utils.parameters_to_vector(actor.policy.parameters())
    metrics["policy/weight_norm"] = flat.norm().item()


def good_enough(actor, metrics, folder):
    """Ends the run."""
    return metrics.get("eval/success_rate", 0) >= 0.95
