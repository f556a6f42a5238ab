"""Assembles a C file from generated functions, their constants and the parts of runtime.c that they call."""

import re
from collections.abc import Iterable, Sequence
from importlib.resources import files

from gsp_agents.c_export.constants import Constants

_PRELUDE = """\
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "This file relies on NaN. Compile it without -ffast-math, or add -fno-finite-math-only."
#endif"""
_FLOAT_LAYER = """\
typedef float weight_t;
struct layer { int outputs, inputs; const weight_t *weights; const float *biases; };
#define SCALED(total, layer, row) (total)"""
_INT8_LAYER = """\
typedef int8_t weight_t;
struct layer { int outputs, inputs; const weight_t *weights; const float *scales, *biases; };
#define SCALED(total, layer, row) ((total) * (layer)->scales[row])"""


def c_function(signature: str, lines: Iterable[str]) -> str:
    return "\n".join([f"{signature} {{", *(f"    {line}".rstrip() for line in lines), "}"])


def c_source(functions: Sequence[str], constants: Constants) -> str:
    code = "\n\n".join(functions)
    layers, arrays = constants.definitions(code)
    layer_type = [_INT8_LAYER if constants.int8 else _FLOAT_LAYER] if layers else []
    # The arrays are long, so they are declared here and given after the code.
    declarations = ["\n".join(f"{array.partition(' = ')[0]};" for array in arrays)] if arrays else []
    return "\n\n".join([_PRELUDE, *layer_type, *declarations, *layers, *_runtime_for(code), code, *arrays]) + "\n"


def _runtime_for(code: str) -> list[str]:
    """Only what is called, as compilers warn of a static function that is not."""
    _, *definitions = files(__package__).joinpath("runtime.c").read_text().strip().split("\n\n")
    called, needed = set(re.findall(r"(\w+)\(", code)), []
    for definition in reversed(definitions):
        names = re.findall(r"(\w+)\(", definition[definition.index("static ") :])
        if names[0] in called:
            called.update(names)
            needed.append(definition)
    return needed[::-1]
