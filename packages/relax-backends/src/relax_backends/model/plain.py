"""What the engine, the trainer and the memory plan must all know of a model on the plain path."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relax_backends.model.spec import ModelSpec


def largest_setting(config: Any, *names: str) -> int:
    """The first of these sizes that the config has, or 0. If its layers differ in it, the largest."""
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    for name in names:
        given = [getattr(layer, name, None) or 0 for layer in layers]
        if size := max(max(each) if isinstance(each, list | tuple) else each for each in given):
            return int(size)
    return 0


def keep_weights_as_loaded(module: Any) -> None:
    """In eval mode RWKV would divide some in place, to spare float16, and so they would be exported and synced."""
    if module.config.model_type == "rwkv":
        module.config.rescale_every = 0


def short_rope_length(spec: "ModelSpec") -> int:
    """The longest input that keeps the rotary frequencies of a short one. For most models that is the context.

    Past it, longrope changes them at every position and in every row of a batch. Dynamic scaling starts only past the
    context, which no sequence reaches.
    """
    parameters: dict[str, Any] = getattr(spec.text_config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
    # PhiMoE switches its scale at that length, whatever its rope type.
    switching = [rope for rope in by_layer_type if rope.get("rope_type") == "longrope" or "long_mscale" in rope]
    return min([spec.context_length, *(rope["original_max_position_embeddings"] for rope in switching)])
