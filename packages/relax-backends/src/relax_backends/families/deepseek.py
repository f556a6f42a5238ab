"""DeepSeek-V3, and GLM-4-MoE, which has its experts."""

from relax_backends.families.family import Family
from relax_backends.layers.attention import Attention
from relax_backends.layers.experts import Experts
from relax_backends.layers.latent_attention import LatentAttention
from relax_backends.layers.mlp import GatedMlp
from relax_backends.layers.norms import RMSNorm
from relax_backends.layers.routers import SigmoidRouter

DECLARED = (
    Family(
        "deepseek_v3",
        {
            "DeepseekV3Attention": LatentAttention,
            "DeepseekV3MLP": GatedMlp,
            "DeepseekV3TopkRouter": SigmoidRouter,
            "DeepseekV3Experts": Experts,
            "DeepseekV3RMSNorm": RMSNorm,
        },
    ),
    Family(
        "glm4_moe",
        {
            "Glm4MoeAttention": Attention,
            "Glm4MoeMLP": GatedMlp,
            "Glm4MoeTopkRouter": SigmoidRouter,
            "Glm4MoeExperts": Experts,
            "Glm4MoeRMSNorm": RMSNorm,
        },
    ),
)
