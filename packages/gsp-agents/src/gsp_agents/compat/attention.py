"""GSP-RL's attention predictor. Its architecture differs from that of our own, so they share no layers."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from gsp_agents.compat.network import Network

_LR = 1e-4
_MASKED = -1e20


def _two_layers(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


class _SelfAttention(nn.Module):
    """Uses its input as the queries, keys and values, with no projection."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        # GSP-RL saves these projections but never trains them, so applying them would break its saved predictors.
        for name in ("values", "keys", "query"):
            self.add_module(name, nn.Linear(width // heads, width // heads, bias=False))
        self.fc_out = nn.Linear(width, width)

    def forward(self, steps: Tensor, mask: Tensor | None) -> Tensor:
        by_head = steps.unflatten(2, (self._heads, -1)).transpose(1, 2)
        bias = None if mask is None else torch.where(mask == 0, _MASKED, 0.0)
        mixed = scaled_dot_product_attention(by_head, by_head, by_head, bias, scale=steps.shape[2] ** -0.5)
        output: Tensor = self.fc_out(mixed.transpose(1, 2).flatten(2))
        return output


class _Block(nn.Module):
    """A post-norm transformer layer."""

    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.attention = _SelfAttention(width, heads)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.feed_forward = _two_layers(width, hidden, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, steps: Tensor, mask: Tensor | None) -> Tensor:
        steps = self.dropout(self.norm1(steps + self.attention(steps, mask)))
        output: Tensor = self.dropout(self.norm2(steps + self.feed_forward(steps)))
        return output


class AttentionEncoder(Network):
    """[batch, max_length, input_size] to [batch, output_size]. `encode_size` is not used."""

    name = "Attention_Encoder"
    _shared_name = True

    def __init__(
        self,
        input_size: int,
        output_size: int,
        min_max_action: float,
        encode_size: int,
        embed_size: int,
        hidden_size: int,
        heads: int,
        forward_expansion: float,
        dropout: float,
        max_length: int,
    ) -> None:
        super().__init__()
        if embed_size % heads:
            raise ValueError(f"embed_size ({embed_size}) must be a multiple of heads ({heads})")
        self.min_max_action, self.embed_size = float(min_max_action), embed_size
        self.word_embedding = _two_layers(input_size, hidden_size, 1)
        self.position_embedding = nn.Embedding(max_length, embed_size)
        self.fc_out = nn.Linear(max_length * embed_size, output_size)
        self.layers = nn.ModuleList([_Block(embed_size, heads, int(forward_expansion * embed_size), dropout)])
        self._setup(_LR)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        # Each step is embedded as a scalar, which is broadcast over its position embedding.
        steps = self.layers[0](self.word_embedding(x) + self.position_embedding.weight, mask)
        return torch.tanh(self.fc_out(steps.flatten(1))) * self.min_max_action
