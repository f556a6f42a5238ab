"""gpt-oss: windows and sinks, and experts with biases and a clamped gate."""

from typing import Any

from relax_backends.families.family import Family
from relax_backends.kernels.shapes import Gating
from relax_backends.layers.attention import Attention
from relax_backends.layers.experts import Experts
from relax_backends.layers.norms import RMSNorm
from relax_backends.layers.routers import Router


class GptOssExperts(Experts):
    alpha: float
    limit: float

    def gating(self, config: Any) -> Gating:
        return Gating(slope=self.alpha, offset=1.0, limit=self.limit)


DECLARED = (
    Family(
        "gpt_oss",
        {
            "GptOssAttention": Attention,
            "GptOssTopKRouter": Router,
            "GptOssExperts": GptOssExperts,
            "GptOssRMSNorm": RMSNorm,
        },
    ),
)
