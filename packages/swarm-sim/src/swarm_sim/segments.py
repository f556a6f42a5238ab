"""Distances between points, line segments and rectangles. Points are complex numbers."""

from collections.abc import Sequence


def to_segment(point: complex, a: complex, b: complex) -> float:
    along = 0.0 if a == b else min(max(((point - a) / (b - a)).real, 0.0), 1.0)
    return abs(a + along * (b - a) - point)


def between_segments(a: complex, b: complex, c: complex, d: complex) -> float:
    if _straddles(a, b, c, d) and _straddles(c, d, a, b):
        return 0.0
    return min(to_segment(a, c, d), to_segment(b, c, d), to_segment(c, a, b), to_segment(d, a, b))


def to_rectangle(a: complex, b: complex, rectangle: Sequence[float]) -> float:
    """From the segment between a and b to the solid rectangle x0, y0, x1, y1."""
    x0, y0, x1, y1 = rectangle
    if x0 <= a.real <= x1 and y0 <= a.imag <= y1:
        return 0.0
    corners = [complex(x0, y0), complex(x1, y0), complex(x1, y1), complex(x0, y1)]
    return min(between_segments(a, b, corners[side - 1], corners[side]) for side in range(4))


def _straddles(a: complex, b: complex, c: complex, d: complex) -> bool:
    """Whether c and d lie on opposite sides of the line through a and b."""
    line = (b - a).conjugate()
    return (line * (c - a)).imag * (line * (d - a)).imag < 0
