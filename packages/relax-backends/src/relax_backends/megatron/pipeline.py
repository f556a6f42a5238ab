"""Runs micro-batches through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from relax_backends.megatron.library import get_forward_backward_func
from relax_backends.megatron.micro_batch import MicroBatch
from relax_backends.megatron.model import ModelShard
from relax_core import Sample

Finish = Callable[[Tensor, MicroBatch], Tensor]
"""From the last stage's hidden states to the scalar to differentiate."""


def run_pipeline(model: ModelShard, batches: Sequence[list[Sample]], finish: Finish, ddp: Any = None) -> None:
    """Run the forward passes. Given the model's `ddp` wrapper, also run backward and reduce the gradients."""
    if not batches:
        return
    trains = ddp is not None

    def loss_func(batch: MicroBatch, hidden: Tensor) -> tuple[Tensor, int, None]:
        # The schedule does not scale a loss that is returned with a token count.
        return finish(hidden, batch), 0, None

    def forward(packed: Iterator[MicroBatch], _module: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        batch = next(packed)
        return model.forward(batch), partial(loss_func, batch)

    # This switches only recomputation. The encoders, which may have dropout, stay in eval mode.
    model.module.decoder.train(trains)
    with torch.set_grad_enabled(trains):
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=map(model.packer.pack, batches),
            model=ddp if trains else model.module,
            num_microbatches=len(batches),
            # Unused, as the stages tell each other their shapes.
            seq_length=1,
            micro_batch_size=1,
            forward_only=not trains,
        )
    # Otherwise the module would keep the last micro-batch's activations.
    model.module.set_input_tensor(None)
