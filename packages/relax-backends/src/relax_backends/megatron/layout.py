"""Whether a parallel layout divides a model and its ranks. It needs no Megatron, so it is known before launch."""

import itertools
import math
from dataclasses import asdict, dataclass
from typing import Any, Self

from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.families import deepstack_depth, is_qwen3_5
from relax_core import InputError

SIZE_SETTINGS = {
    "tensor": "tensor_model_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "context": "context_parallel_size",
    "expert": "expert_model_parallel_size",
    "expert_tensor": "expert_tensor_parallel_size",
}
_FLAGS = {size: f"--{name.replace('_', '-')}" for size, name in SIZE_SETTINGS.items()}
TOO_SHALLOW = "leaves the first stage, which has the encoders, fewer than the {depth} layers that take their features"


@dataclass(frozen=True)
class ParallelLayout:
    tensor: int
    pipeline: int
    context: int
    expert: int
    expert_tensor: int | None
    """None follows `tensor`."""

    @classmethod
    def of(cls, config: MegatronConfig) -> Self:
        return cls(**{size: getattr(config, name) for size, name in SIZE_SETTINGS.items()})

    @property
    def expert_shards(self) -> int:
        """How many ranks of a stage share its experts' weights."""
        return self.expert * (self.expert_tensor or self.tensor)

    def data(self, ranks: int) -> int:
        return ranks // (self.tensor * self.pipeline * self.context)

    def describe(self, ranks: int) -> str:
        sizes = {"TP": self.tensor, "PP": self.pipeline, "CP": self.context, "DP": self.data(ranks)}
        experts = f", experts over EP {self.expert} x TP {self.expert_tensor or self.tensor}" * (self.expert > 1)
        return " x ".join(f"{name} {size}" for name, size in sizes.items()) + experts

    def check(self, model: Any, ranks: int) -> None:
        """`model` is a full Hugging Face config, with any encoders. The error offers the nearest layout that fits."""
        if problem := self._problem(model, ranks):
            nearest = asdict(self._nearest(model, ranks))
            changes = " ".join(f"{_FLAGS[k]} {nearest[k]}" for k, size in asdict(self).items() if nearest[k] != size)
            raise InputError(f"{problem}. The nearest layout that fits has {changes}.")

    def _problem(self, architecture: Any, ranks: int) -> str | None:
        model = architecture.get_text_config()
        experts = getattr(model, "num_experts", 0)
        if not experts and (self.expert > 1 or self.expert_tensor not in (None, self.tensor)):
            return f"{_FLAGS['expert' if self.expert > 1 else 'expert_tensor']} is for a model with experts"
        parts = [
            ("tensor", self.tensor, model.num_attention_heads, "attention heads"),
            ("tensor", self.tensor, getattr(model, "intermediate_size", 0), "feed-forward units"),
            ("pipeline", self.pipeline, model.num_hidden_layers, "layers"),
        ]
        if self.tensor % model.num_key_value_heads:  # Otherwise several ranks share each key-value head.
            parts.append(("tensor", self.tensor, model.num_key_value_heads, "key-value heads"))
        if experts:
            splitter = "expert_tensor" if self.expert_tensor else "tensor"
            parts.append(("expert", self.expert, experts, "experts"))
            parts.append((splitter, getattr(self, splitter), model.moe_intermediate_size, "units in an expert"))
        if is_qwen3_5(model):
            shared, heads = getattr(model, "shared_expert_intermediate_size", 0), model.linear_num_key_heads
            parts.append(("tensor", self.tensor, shared, "units in the shared expert"))
            parts.append(("tensor", self.tensor, heads, "Gated DeltaNet key heads"))
            # A recurrence needs its whole sequence, so there the context-parallel ranks split the heads instead.
            each = " on each tensor-parallel rank" * (self.tensor > 1)
            parts.append(("context", self.context, heads // self.tensor, f"Gated DeltaNet key heads{each}"))
        for name, size, count, what in parts:
            if count % size:
                return f"{_FLAGS[name]} {size} does not divide the model's {count} {what}"
        if model.num_hidden_layers // self.pipeline < (depth := deepstack_depth(architecture)):
            return f"{_FLAGS['pipeline']} {self.pipeline} {TOO_SHALLOW.format(depth=depth)}"
        meshes = {
            "tensor x pipeline x context": (self.tensor, self.pipeline, self.context),
            "expert x expert tensor x pipeline": (self.expert, self.expert_tensor or self.tensor, self.pipeline),
        }
        for names, sizes in meshes.items():
            if ranks % math.prod(sizes):
                return (
                    f"The {names} parallel sizes ({' x '.join(map(str, sizes))}) do not divide the {ranks} GPUs or "
                    "processes that --resource gives the actor"
                )
        return None

    def _nearest(self, model: Any, ranks: int) -> "ParallelLayout":
        """The fewest sizes changed, each by the smallest factor. A size of 1 stays 1, as raising it never helps."""
        wanted = list(asdict(self).values())
        divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
        choices: list[list[Any]] = [[None] if size is None else [1] if size == 1 else divisors for size in wanted]

        def distance(sizes: tuple[Any, ...]) -> tuple[int, float]:
            factors = [abs(math.log(new / old)) for new, old in zip(sizes, wanted, strict=True) if new != old]
            return len(factors), round(sum(factors), 9)

        candidates = (ParallelLayout(*sizes) for sizes in sorted(itertools.product(*choices), key=distance))
        return next(layout for layout in candidates if not layout._problem(model, ranks))
