"""How much memory a micro-batch takes in the trainer, computed from the model's config."""

from relax_backends.model.adapters import adapter_shapes
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.head import KEPT_CHUNKS, chunk_rows

_FLOAT32 = 4


def fast_path_bytes(spec: ModelSpec, tokens: int, longest: int, *, checkpointing: bool) -> int:
    """The peak of a forward and backward pass over `tokens`, in sequences of up to `longest`."""
    config, itemsize = spec.text_config, spec.dtype.itemsize
    layers, layer = config.num_hidden_layers, _layer_bytes(spec, longest)
    stream = config.hidden_size * itemsize
    kept = layers * (stream if checkpointing else layer)
    # The peak comes either in the head, or while the last layer's gradients are computed.
    in_a_layer = tokens * (_backward_bytes(spec) + (layer if checkpointing else 0))
    return int(tokens * kept + max(_head_bytes(spec, tokens), in_a_layer))


def generic_bytes(spec: ModelSpec, tokens: int, *, checkpointing: bool) -> int:
    """A rough estimate for layers that are not ours: those of the plain path and of Megatron."""
    config = spec.text_config
    hidden, layers = config.hidden_size, config.num_hidden_layers
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = experts * (getattr(config, "moe_intermediate_size", inner) + hidden)
    # The backward pass keeps four tensors of the feed-forward width, and about ten of the hidden one.
    layer = 4 * inner + 10 * hidden
    kept = layers * hidden + layer if checkpointing else layers * layer
    chunk = chunk_rows(config.vocab_size, "reference", spec.device.type)
    logit_rows = min(tokens, chunk)
    return int(tokens * kept * spec.dtype.itemsize + 16 * logit_rows * config.vocab_size)


def _layer_bytes(spec: ModelSpec, longest: int) -> float:
    """What one layer keeps of one token for the backward pass."""
    config, (layers, key_heads, size) = spec.text_config, spec.cache_shape
    hidden, heads = config.hidden_size, config.num_attention_heads
    # Each norm's input and output, then attention's inputs and output.
    elements: float = 4 * hidden + 2 * (heads + key_heads) * size
    scalars = 2 + heads
    if config.model_type.startswith("qwen3"):  # These also normalise each query and key.
        elements, scalars = elements + (heads + key_heads) * size, scalars + heads + key_heads
    if chosen := getattr(config, "num_experts_per_tok", None):
        elements += chosen * (3 * hidden + 4 * config.moe_intermediate_size)
        scalars += config.num_experts + 8 * chosen
    else:
        elements += (3 if spec.lora else 2) * config.intermediate_size
    if spec.lora:
        elements += spec.lora.lora_rank * len(adapter_shapes(spec)) / 2 / layers
    if spec.kernels == "reference":
        # Tiled attention copies each tile's ancestors, on a GPU once for each query head, and then its output.
        copies = min(longest / 256, 4) + 1
        elements += 2 * size * (copies * (key_heads if spec.device.type == "cpu" else heads) - key_heads)
        elements += heads * size + (longest / 2 + max(128, longest / 8)) / layers
    return float(elements * spec.dtype.itemsize + scalars * _FLOAT32)


def _backward_bytes(spec: ModelSpec) -> int:
    """The temporary gradients of one token in a feed-forward layer."""
    config = spec.text_config
    if chosen := getattr(config, "num_experts_per_tok", None):
        return int(3 * chosen * config.hidden_size * spec.dtype.itemsize)
    return int((3 * config.intermediate_size + config.hidden_size) * spec.dtype.itemsize)


def _head_bytes(spec: ModelSpec, tokens: int) -> int:
    config, itemsize = spec.text_config, spec.dtype.itemsize
    rows = min(tokens, chunk_rows(config.vocab_size, spec.kernels, spec.device.type))
    logits = min(tokens, (KEPT_CHUNKS + 1) * rows) * itemsize
    copies = 3 * _FLOAT32 * rows if spec.kernels == "reference" else 0
    # In mixed precision the head's weight gradient is computed whole for each chunk, and summed in float32.
    weight = config.hidden_size * (itemsize + _FLOAT32) if itemsize < _FLOAT32 and not spec.lora else 0
    return int((logits + copies + weight) * config.vocab_size + 3 * tokens * config.hidden_size * itemsize)
