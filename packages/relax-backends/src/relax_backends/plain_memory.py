"""How much memory the plain path takes, computed from the model's config."""

from relax_backends.activations import generic_bytes
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.head import chunk_rows


def training_bytes(spec: ModelSpec, tokens: int, longest: int, *, checkpointing: bool) -> int:
    """The peak of a forward and backward pass over `tokens`, in sequences of up to `longest`."""
    vocabulary = spec.text_config.vocab_size
    beyond_a_chunk = max(0, longest - chunk_rows(vocabulary, "reference", spec.device.type))
    return int(generic_bytes(spec, longest, checkpointing=checkpointing) + 16 * beyond_a_chunk * vocabulary)
