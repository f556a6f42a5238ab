"""Training: whole samples and a loss in, new weights out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from relax_core.sample import Experts, Floats, Sample
from relax_core.seams.weights import NamedTensors
from relax_core.token_sets import TokenSets, TopLogProbs

if TYPE_CHECKING:
    from torch import Tensor


class Loss(Protocol):
    """The loss of one optimizer step. It holds the step's normalisers, so micro-batches simply add up."""

    @property
    def temperature(self) -> float: ...

    def __call__(
        self, samples: Sequence[Sample], log_probs: Tensor, entropy: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """These samples' share of the loss, and of each diagnostic.

        `log_probs` and `entropy` are [tokens]: each sample's masked tokens in turn.
        """


class TokenSetLoss(Loss, Protocol):
    """A loss that also reads other tokens' log-probs. A trainer passes them only where `token_sets` names some."""

    def token_sets(self, samples: Sequence[Sample]) -> TokenSets | None:
        """What to score for a micro-batch."""

    def __call__(
        self, samples: Sequence[Sample], log_probs: Tensor, entropy: Tensor, set_log_probs: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`set_log_probs` is [entries], over the whole vocabulary as `log_probs` is. A token outside it has -inf."""


class LogProbModel(Protocol):
    def log_probs(self, samples: Sequence[Sample], temperature: float) -> list[Floats]:
        """For each sample, an array aligned with its tokens: log-probs where it is masked in, and 0 elsewhere.

        The policy's are renormalised over the samples' sampling masks.
        """


class TopKModel(Protocol):
    """What --opd-log-prob-top-k needs of the teacher."""

    def top_log_probs(
        self, samples: Sequence[Sample], temperature: float, k: int
    ) -> tuple[list[Floats], list[TopLogProbs]]:
        """As `log_probs`, with the `k` likeliest tokens wherever a sample is masked in."""


class RoutingRecorder(Protocol):
    """What --use-routing-replay needs of the policy's trainer, and of a replica."""

    def log_probs_and_experts(
        self, samples: Sequence[Sample], temperature: float
    ) -> tuple[list[Floats], list[Experts]]:
        """As `log_probs`, with the experts that each sample's tokens went to."""


class PolicyReplica(LogProbModel, Protocol):
    def load_weights(self, tensors: NamedTensors) -> None: ...


class Snapshot(Protocol):
    """What `save` would write on this rank, valid until the next call of the trainer. Nothing here is a collective.

    A trainer whose class defines `snapshot()` beside `save` is saved while the next steps train.
    """

    @property
    def nbytes(self) -> int: ...

    def on_host(self) -> Snapshot:
        """A copy in host memory, which stays valid. Its `write` is called on another thread."""

    def write(self, directory: Path) -> None: ...


class MovingReference(LogProbModel, Protocol):
    """A reference model in the trainer's processes. Every rank makes each call."""

    def update(self) -> None:
        """Take the policy's present weights."""

    def save(self, directory: Path) -> None:
        """`directory` is the trainer's checkpoint."""

    def load(self, directory: Path) -> None: ...


class Trainer(LogProbModel, Protocol):
    """Its methods block, so roles call them through `relax_core.device.on_device`."""

    def step(self, samples: Sequence[Sample], loss: Loss) -> dict[str, float]:
        """One optimizer step. Returns `loss`, `grad_norm`, `lr` and the loss's diagnostics."""

    def weights(self) -> NamedTensors: ...

    def sleep(self) -> None:
        """Move weights and optimizer state off the accelerator, until `wake`. Only `save` works meanwhile."""

    def wake(self) -> None: ...

    def save(self, directory: Path) -> None:
        """Write weights and optimizer state, as safetensors and JSON."""

    def load(self, directory: Path) -> None: ...


@dataclass(frozen=True)
class Share:
    """A rank's place among the data-parallel ones. Ranks that split one copy of the model have the same `index`."""

    index: int = 0
    count: int = 1
    reports: bool = True
    """Whether this rank is the one, of those with its index, whose results count."""


class StreamingTrainer(Trainer, Protocol):
    """Takes an update in several parts, and on each rank only the samples of its `share`, also in `log_probs`.

    Every rank makes every call, even with no samples.
    """

    @property
    def share(self) -> Share: ...

    def accumulate(self, samples: Sequence[Sample], loss: Loss) -> dict[str, float]:
        """Add to the update's gradient. Returns this part's `loss` and diagnostics, summed over the ranks."""

    def apply(self, samples: Sequence[Sample], loss: Loss, scale: float) -> dict[str, float]:
        """Accumulate the last part, multiply the gradient by `scale` and take the step. Adds `grad_norm` and `lr`."""

    def discard(self) -> None:
        """Forget what has been accumulated."""


class ValueTrainer(Protocol):
    """A critic's `Trainer`. It hands its loss values in place of log-probs."""

    def values(self, samples: Sequence[Sample]) -> list[Floats]:
        """Aligned as `log_probs` are. A token's value is that of the tokens before it."""

    def step(self, samples: Sequence[Sample], loss: Loss) -> dict[str, float]: ...

    def save(self, directory: Path) -> None: ...

    def load(self, directory: Path) -> None: ...
