"""The arrays and layers that a C file keeps in flash."""

import re
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from gsp_agents.c_export.expressions import Entry, Expression, Formula, literal
from gsp_agents.c_export.trace import UnsupportedError

LARGEST_INTEGER = 2**24
"""A float32 holds every integer up to this one."""
_INT8_LIMIT, _LINE = 127, 112
_C_TYPES = {torch.float32: "float", torch.int8: "int8_t", torch.int16: "int16_t", torch.int32: "int32_t"}


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 rows, and the scale of each. A row's largest magnitude becomes 127."""
    scales = weight.abs().amax(dim=1) / _INT8_LIMIT
    whole = weight / torch.where(scales > 0, scales, 1)[:, None]
    return whole.round().clamp(-_INT8_LIMIT, _INT8_LIMIT).to(torch.int8), scales


class Constants:
    """Equal ones are stored once, under the name of the weight that they come from."""

    def __init__(self, weights: Mapping[str, Tensor], *, int8: bool = False) -> None:
        self.int8 = int8
        self._weight_names = {tensor.untyped_storage().data_ptr(): name for name, tensor in weights.items()}
        self._names: dict[object, str] = {}
        self._arrays: dict[str, Tensor] = {}
        self._layers: dict[str, str] = {}

    def entry(self, tensor: Tensor) -> Expression:
        if not tensor.is_floating_point() and tensor.double().abs().max() > LARGEST_INTEGER:
            raise UnsupportedError(f"it has integers beyond {LARGEST_INTEGER:,}, which a float32 would round.")
        name = self._name_of(tensor, "table")
        values = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())].float()
        first = values.flatten()[0]
        if (values == first).all() or values.isnan().all():
            return Formula(literal(float(first)))
        if values.isfinite().all():
            array = self.array(values, name)
            return Entry(array, Entry.dense(array, values.shape).layout.expand(tensor.shape))
        # C has no constant for an infinity without math.h, so these are stored as their bits.
        array = self.array(values.contiguous().view(torch.int32), name)
        return Formula("from_bits({})", (Entry(array, Entry.dense(array, values.shape).layout.expand(tensor.shape)),))

    def array(self, values: Tensor, name: str) -> str:
        name = self._unique((values.dtype, values.detach().numpy().tobytes()), name)
        self._arrays[name] = values.detach().flatten()
        return name

    def layer(self, weight: Tensor, bias: Tensor | None) -> str:
        """A `struct layer` for a weight [outputs, inputs]."""
        name = self._name_of(weight, "matrix")
        arrays = [weight.float()] if not self.int8 else quantised(weight.float())
        fields = [self.array(each, name + end) for each, end in zip(arrays, ("", "_scales"), strict=False)]
        fields.append("NULL" if bias is None else self.array(bias.float(), self._name_of(bias, "bias")))
        members = ", ".join([*map(str, weight.shape), *fields])
        name = self._unique(members, f"{name.replace('_weight', '')}_layer")
        self._layers[name] = members
        return name

    def definitions(self, code: str) -> tuple[list[str], list[str]]:
        """Of the layers and of the arrays that this code uses."""
        names, arrays = set(re.findall(r"\w+", code)), []
        layers = {name: members for name, members in self._layers.items() if name in names}
        names.update(*(members.split(", ") for members in layers.values()))
        for name, values in self._arrays.items():
            if name in names:
                numbers = [f"{each!s}f" for each in values.numpy()] if values.is_floating_point() else values.tolist()
                rows = "\n".join(_rows(map(str, numbers)))
                arrays.append(f"static const {_C_TYPES[values.dtype]} {name}[{len(values)}] = {{\n{rows}\n}};")
        return [f"static const struct layer {name} = {{\n    {each}\n}};" for name, each in layers.items()], arrays

    def _name_of(self, tensor: Tensor, default: str) -> str:
        name = self._weight_names.get(tensor.untyped_storage().data_ptr(), default)
        return re.sub(r"[^A-Za-z0-9]+", "_", name)

    def _unique(self, key: object, name: str) -> str:
        if key not in self._names:
            is_taken = name in self._arrays or name in self._layers or "_" not in name
            self._names[key] = f"{name}_c{len(self._names)}" if is_taken else name
        return self._names[key]


def _rows(numbers: Iterable[str]) -> Iterator[str]:
    row = "   "
    for number in numbers:
        if len(row) + len(number) > _LINE:
            yield row
            row = "   "
        row += f" {number},"
    yield row
