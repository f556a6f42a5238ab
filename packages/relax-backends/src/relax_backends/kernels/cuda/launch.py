"""How the Triton kernels are declared and launched."""

from collections.abc import Callable
from typing import Any

import triton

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


def head_constants(heads: int, key_heads: int, size: int) -> dict[str, Any]:
    """What every attention kernel is compiled for."""
    return {"heads": heads, "key_heads": key_heads, "size": size, "width": power_of_two(size, MIN_DOT_SIZE)}


def key_block(size: int, itemsize: int) -> int:
    """How many keys an attention kernel reads at once, to fit the 99 KiB of a small GPU's shared memory."""
    return min(64, max(MIN_DOT_SIZE, 2**14 // (power_of_two(size) * itemsize)))
