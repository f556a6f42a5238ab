"""PPO's critic: a language model with a value head."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from relax_backends.config import TrainerConfig
from relax_backends.model.policy import Policy
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer import plain
from relax_backends.trainer.scoring import Extra, Scores
from relax_backends.trainer.trainer import TorchTrainer
from relax_core import Floats, Sample


class _ValueModel(Policy):
    def _replace_head(self) -> None:
        # This frees the LM head, unless it is tied to the embeddings.
        head = nn.utils.skip_init(nn.Linear, self.module.get_output_embeddings().in_features, 1)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        self.module.set_output_embeddings(head)


class TorchCritic(TorchTrainer):
    """A trainer for one device, whose loss gets values in place of log-probs, and zeros for entropy."""

    _is_critic = True
    _is_policy = False

    def __init__(self, spec: ModelSpec, config: TrainerConfig, total_updates: int = 1) -> None:
        super().__init__(_ValueModel(spec, trainable=True), config, total_updates)
        self._value_head = self._policy.module.get_output_embeddings()

    def values(self, samples: Sequence[Sample]) -> list[Floats]:
        """For each trained token, the value of the prefix before it, aligned with the sample's tokens. 0 elsewhere."""
        return self.log_probs(samples, 1.0)

    def _head(self, hidden: Tensor, targets: Tensor, temperature: float, extra: Extra) -> Scores:
        # Use float32, because bfloat16 would round away the differences between neighbouring values.
        values = functional.linear(hidden.float(), self._value_head.weight.float(), self._value_head.bias.float())
        return values[:, 0], values.new_zeros(len(values))

    def _score_plain(self, samples: list[Sample], temperature: float, extra: Extra) -> Scores:
        # Take the head's input, since some families scale or cap its output.
        hidden = plain.head_inputs(self._policy, samples)
        return self._head(hidden, hidden.new_empty(0), temperature, extra)
