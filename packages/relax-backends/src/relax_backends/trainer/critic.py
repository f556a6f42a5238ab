"""PPO's critic: a language model's body under a value head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from relax_backends.config import TrainerConfig
from relax_backends.model.policy import Policy
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.packing import model_input, predicting
from relax_backends.trainer.trainer import TorchTrainer
from relax_core import Floats, Sample


class _ValueModel(Policy):
    def _replace_head(self) -> None:
        # In place of the vocabulary's head, which is freed unless the embeddings share it.
        head = nn.utils.skip_init(nn.Linear, self.module.get_output_embeddings().in_features, 1)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        self.module.set_output_embeddings(head)


class TorchCritic(TorchTrainer):
    """A trainer for one device, whose loss gets values in place of log-probs, and zeros for entropy."""

    _is_critic = True

    def __init__(self, spec: ModelSpec, config: TrainerConfig, total_updates: int = 1) -> None:
        super().__init__(_ValueModel(spec, trainable=True), config, total_updates)
        self._value_head = self._policy.module.get_output_embeddings()

    def values(self, samples: Sequence[Sample]) -> list[Floats]:
        """Aligned with each sample's tokens: where one is masked in, the value of those before it. 0 elsewhere."""
        return self.log_probs(samples, 1.0)

    def _head(self, hidden: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        # In float32, as bfloat16 would round away the differences between neighbouring values.
        values = functional.linear(hidden.float(), self._value_head.weight.float(), self._value_head.bias.float())
        return values[:, 0], values.new_zeros(len(values))

    def _score_alone(self, samples: list[Sample], temperature: float) -> tuple[Tensor, Tensor]:
        (sample,) = samples
        tokens = self._tensor(model_input(sample))[None]
        # What the head is given, since some families scale or cap what it returns.
        given: list[Tensor] = []
        with self._value_head.register_forward_pre_hook(lambda _, inputs: given.extend(inputs)):
            self._policy.module(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
        return self._head(given[0][0, self._tensor(predicting(sample))], tokens, temperature)
