"""Replay and rollout buffers for many interleaved streams of experience, in numpy alone."""

from gsp_buffers.atomic import write_atomically
from gsp_buffers.labelled import LabelledBatch, LabelledSequenceBuffer
from gsp_buffers.replay import Batch, ReplayBuffer
from gsp_buffers.rollout import Rollout, RolloutBuffer
from gsp_buffers.sequence import SequenceBuffer, Sequences

__all__ = [
    "Batch",
    "LabelledBatch",
    "LabelledSequenceBuffer",
    "ReplayBuffer",
    "Rollout",
    "RolloutBuffer",
    "SequenceBuffer",
    "Sequences",
    "write_atomically",
]
