"""torch's operators that have a form in C. All others are decomposed into these."""

# Fields are named as in torch's schemas, and `:?` marks a truth value. The functions are in runtime.c.
_NUMBERS = {
    "add": "{self} + {other}",
    "sub": "{self} - {other}",
    "rsub": "{other} - {self}",
    "mul": "{self} * {other}",
    "div": "{self} / {other}",
    "neg": "-{self}",
    "reciprocal": "1.0f / {self}",
    "where": "{condition:?} ? {self} : {other}",
    "pow": "pow_f({self}, {exponent})",
    "square": "square_f({self})",
    **{name: f"{name}_f({{self}}, {{other}})" for name in ("maximum", "minimum", "remainder", "fmod", "atan2")},
    **{name: f"{name}_f({{self}})" for name in ("abs", "floor", "trunc", "round", "sqrt", "sin", "cos", "erf")},
    **{name: f"{name}_f({{self}})" for name in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "relu")},
}
_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
TRUTHS = {
    "isnan": "is_nan({self})",
    **{name: f"{{self}} {sign} {{other}}" for name, sign in _SIGNS.items()},
    **dict.fromkeys(("logical_and", "bitwise_and"), "{self:?} && {other:?}"),
    **dict.fromkeys(("logical_or", "bitwise_or"), "{self:?} || {other:?}"),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), "{self:?} != {other:?}"),
    **dict.fromkeys(("logical_not", "bitwise_not"), "!{self:?}"),
}
FORMULAS = _NUMBERS | TRUTHS

CONVERSIONS = {"_to_copy": "self", "convert_element_type": "a", "copy": "src", "clone": "self"}
"""Each one's source."""

REDUCTIONS = {
    "sum": (0.0, "{} + {}"),
    "cumsum": (0.0, "{} + {}"),
    "prod": (1.0, "{} * {}"),
    "amax": (float("-inf"), "maximum_f({}, {})"),
    "amin": (float("inf"), "minimum_f({}, {})"),
}
"""The total of no terms, and the total with one more."""

VIEWS = {"view", "_unsafe_view", "alias", "detach", "expand", "broadcast_in_dim", "squeeze", "unsqueeze"}
VIEWS |= {"slice", "select", "t", "transpose", "permute", "unfold", "diagonal"}

REARRANGEMENTS = {
    **dict.fromkeys(("index", "index_select", "gather", "flip", "roll", "repeat"), ("self",)),
    **dict.fromkeys(("reflection_pad1d", "replication_pad1d"), ("self",)),
    **dict.fromkeys(("slice_scatter", "select_scatter", "diagonal_scatter"), ("self", "src")),
    "index_put": ("self", "values"),
}
"""These only move the entries of the named arguments, to places that are known if their indices are constants."""

PRIMITIVES = {*FORMULAS, *CONVERSIONS, *REDUCTIONS, *VIEWS, *REARRANGEMENTS, "cat", "bmm", "affine", "lstm_layer"}
