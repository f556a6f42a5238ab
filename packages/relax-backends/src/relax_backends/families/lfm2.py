"""LFM2, dense and MoE. Most of its layers are short convolutions."""

from relax_backends.families.family import Family
from relax_backends.layers.attention import Attention
from relax_backends.layers.experts import Experts
from relax_backends.layers.mlp import GatedMlp
from relax_backends.layers.norms import RMSNorm
from relax_backends.layers.recurrent import ShortConvolution
from relax_backends.layers.routers import SigmoidRouter


class Lfm2Attention(Attention):
    output_name = "out_proj"
    norm_names = ("q_layernorm", "k_layernorm")


class Lfm2Mlp(GatedMlp):
    names = ("w1", "w3", "w2")


class Lfm2Router(SigmoidRouter):
    epsilon = 1e-6


DECLARED = (
    Family(
        "lfm2",
        {
            "Lfm2Attention": Lfm2Attention,
            "Lfm2ShortConv": ShortConvolution,
            "Lfm2MLP": Lfm2Mlp,
            "Lfm2RMSNorm": RMSNorm,
        },
        last_norm="embedding_norm",
    ),
    Family(
        "lfm2_moe",
        {
            "Lfm2MoeAttention": Lfm2Attention,
            "Lfm2MoeShortConv": ShortConvolution,
            "Lfm2MoeMLP": Lfm2Mlp,
            "Lfm2MoeTopKRouter": Lfm2Router,
            "Lfm2MoeExperts": Experts,
            "Lfm2MoeRMSNorm": RMSNorm,
        },
        last_norm="embedding_norm",
    ),
)
