"""How much memory a micro-batch takes in the trainer, computed from the model's config."""

from relax_backends.kernels.delta_rule import WORKSPACE_BYTES, workspace_bytes
from relax_backends.kernels.shapes import AttentionShape, DeltaRuleShape, ExpertsShape, MlpShape
from relax_backends.model.adapters import adapter_shapes
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.head import KEPT_CHUNKS, chunk_rows

_FLOAT32 = 4


def fast_path_bytes(spec: ModelSpec, tokens: int, longest: int, *, checkpointing: bool, is_sharded: bool) -> int:
    """The peak of a forward and backward pass over `tokens`, in sequences of up to `longest`."""
    layers, stream = _layer_bytes(spec, longest), spec.text_config.hidden_size * spec.dtype.itemsize
    kept = len(layers) * stream if checkpointing else sum(layers)
    # The peak comes either in the head, or while the last layer's gradients are computed.
    in_a_layer = _backward_bytes(spec, tokens) + (tokens * max(layers) if checkpointing else 0)
    return int(tokens * kept + max(_head_bytes(spec, tokens, is_sharded), in_a_layer))


def generic_bytes(spec: ModelSpec, tokens: int, *, checkpointing: bool) -> int:
    """A rough estimate for layers that are not ours: Megatron's."""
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


def _layer_bytes(spec: ModelSpec, longest: int) -> list[float]:
    """What each layer keeps of one token for the backward pass."""
    layout, further = spec.layout, 0.0
    if spec.lora:
        further += spec.lora.lora_rank * len(adapter_shapes(spec)) / 2
    for shape in layout.of(AttentionShape) if spec.kernels == "reference" else ():
        # Tiled attention copies each tile's ancestors, on a GPU once for each query head, and then its output.
        seen = min(longest, 2 * shape.window or longest)
        copies, masked = min(seen / 256, 4) + 1, seen / 2 + max(128, longest / 8)
        is_plain = not (shape.softcap or shape.has_sinks)
        heads = shape.key_heads if spec.device.type == "cpu" and is_plain else shape.heads
        further += 2 * shape.size * (copies * heads - shape.key_heads) + shape.heads * shape.size
        further += masked / len(layout.saved) if is_plain else 3 * shape.heads * masked
    further /= len(layout.saved)
    return [(values + further) * spec.dtype.itemsize + floats * _FLOAT32 for values, floats in layout.saved]


def _backward_bytes(spec: ModelSpec, tokens: int) -> int:
    """The temporary tensors of the part whose gradients need the most."""
    hidden, itemsize, layout = spec.text_config.hidden_size, spec.dtype.itemsize, spec.layout
    widths = [3 * shape.inner + hidden for shape in layout.of(MlpShape)]
    widths += [3 * shape.top_k * max(hidden, shape.inner) for shape in layout.of(ExpertsShape)]
    in_chunks = [
        min(WORKSPACE_BYTES, shape.heads * workspace_bytes(tokens // 64, 64, shape.size, shape.value_size, itemsize))
        for shape in (layout.of(DeltaRuleShape) if spec.kernels != "cpu" else ())
    ]
    # By a recurrent part's turn, the feed-forward part after it has freed its gate and its up projection.
    freed = 2 * min((shape.inner for shape in layout.of(MlpShape)), default=0) * tokens * itemsize
    return int(max([tokens * max(widths, default=0) * itemsize, *(needed - freed for needed in in_chunks)]))


def _head_bytes(spec: ModelSpec, tokens: int, is_sharded: bool) -> int:
    config, itemsize = spec.text_config, spec.dtype.itemsize
    rows = min(tokens, chunk_rows(config.vocab_size, spec.kernels, spec.device.type))
    logits = min(tokens, (KEPT_CHUNKS + 1) * rows) * itemsize + bool(spec.logit_cap) * rows * itemsize
    copies = 3 * _FLOAT32 * rows if spec.kernels == "reference" else 0
    # In mixed precision torch computes the head's weight gradient whole for each chunk, and sums it in float32.
    sums_apart = itemsize < _FLOAT32 and not spec.lora and (spec.kernels != "cuda" or is_sharded)
    weight = config.hidden_size * (itemsize + _FLOAT32) if sums_apart else 0
    return int((logits + copies + weight) * config.vocab_size + 3 * tokens * config.hidden_size * itemsize)
