"""Numbers as people read them."""


def format_number(value: float) -> str:
    """Four significant digits, but whole numbers in the thousands are written out."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
