"""How the Triton kernels are declared and launched."""

import math
from collections.abc import Callable
from typing import Any

import triton

from relax_backends.kernels.shapes import AttentionShape

LOG2_E = math.log2(math.e)
MIN_DOT_SIZE = 16
"""`tl.dot` takes no smaller dimension."""


def kernel(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`. It would otherwise compile again when one of the `varying` integers is 1 or a multiple of 16."""
    decorator: Callable[[Callable[..., Any]], Any] = triton.jit(do_not_specialize=varying)
    return decorator


def power_of_two(size: int, least: int = 1) -> int:
    """The smallest that is at least `size` and `least`, since Triton's blocks have no other sizes."""
    return max(least, 1 << (size - 1).bit_length())


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def head_constants(shape: AttentionShape) -> dict[str, Any]:
    """What every attention kernel is compiled for. Scores are in units of log 2."""
    return {
        "heads": shape.heads,
        "key_heads": shape.key_heads,
        "size": shape.size,
        "width": power_of_two(shape.size, MIN_DOT_SIZE),
        "value_size": shape.value_size,
        "value_width": power_of_two(shape.value_size, MIN_DOT_SIZE),
        "scale": shape.scale * LOG2_E,
        "softcap": shape.softcap * LOG2_E,
    }
