"""Writes kernels in LLVM's instructions, and compiles them for this CPU.

A kernel takes the address of its arguments, which are all int64. It computes in vectors of float32, so booleans are 0
or 1, and integers are rounded. No arithmetic is reordered, so a result is the same in every process.
"""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from functools import cache, partialmethod
from typing import Any, Literal

import llvmlite.binding as binding
import torch
from llvmlite import ir

binding.initialize_native_target()
binding.initialize_native_asmprinter()
_FEATURES = binding.get_host_cpu_features()

LANES = 16 if _FEATURES.get("avx512f", False) else 8
INT64, INT32 = ir.IntType(64), ir.IntType(32)
ELEMENTS = {torch.float32: ir.FloatType(), torch.bool: ir.IntType(8), torch.int64: INT64}
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_ENGINES: list[Any] = []  # Each owns a kernel's code.

Access = Literal["contiguous", "broadcast", "strided"]


class Kernel:
    def __init__(self) -> None:
        self._module = ir.Module()
        function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), [INT64]), "kernel")
        self.ir = ir.IRBuilder(function.append_basic_block())
        self._start, self._read = function.args[0], itertools.count()

    def arguments(self, count: int) -> list[Any]:
        """The next `count` of them."""
        return [self.integer_at(self.offset(self._start, next(self._read), 8)) for _ in range(count)]

    def integer_at(self, address: Any) -> Any:
        return self.ir.load(self.ir.inttoptr(address, INT64.as_pointer()))

    def offset(self, address: Any, index: Any, stride: Any) -> Any:
        return self.ir.add(address, self.ir.mul(_integer(index), _integer(stride)))

    def least(self, first: Any, second: Any) -> Any:
        return self.call("llvm.smin.i64", INT64, _integer(first), _integer(second))

    def loop(self, end: Any, step: int, body: Callable[..., Any], *carried: "Lanes") -> list["Lanes"]:
        """Calls `body(index, *carried)` for each index below `end`. It returns the next `carried`, as this does."""
        build, before = self.ir, self.ir.block
        test, inside, after = (build.append_basic_block() for _ in range(3))
        build.branch(test)
        build.position_at_end(test)
        firsts = [INT64(0), *(each.value for each in carried)]
        index, *values = nodes = [build.phi(first.type) for first in firsts]
        build.cbranch(build.icmp_signed("<", index, end), inside, after)
        build.position_at_end(inside)
        current = [Lanes(self, value) for value in values]
        following = body(index, *current) or []
        nexts = [build.add(index, INT64(step)), *(each.value for each in following)]
        for node, first, later in zip(nodes, firsts, nexts, strict=True):
            node.add_incoming(first, before)
            node.add_incoming(later, build.block)
        build.branch(test)
        build.position_at_end(after)
        return current

    def first_lanes(self, count: Any) -> Any:
        """A mask. `count` may be negative, or more than there are lanes."""
        lanes = ir.VectorType(INT32, LANES)(list(range(LANES)))
        return self.ir.icmp_signed("<", lanes, self._splat(self.ir.trunc(self.least(count, LANES), INT32)))

    def load(
        self,
        address: Any,
        access: Access = "contiguous",
        mask: Any = None,
        stride: Any = None,
        dtype: torch.dtype = torch.float32,
    ) -> "Lanes":
        kind = ir.VectorType(ELEMENTS[dtype], LANES)
        if access == "broadcast":
            value = self._splat(self.ir.load(self.ir.inttoptr(address, kind.element.as_pointer())))
        elif access == "contiguous" and mask is None:
            value = self.ir.load(self.ir.inttoptr(address, kind.as_pointer()), align=1)
        else:
            name, place = self._masked("load" if access == "contiguous" else "gather", kind, address, stride)
            value = self.call(name, kind, place, INT32(1), mask or self.first_lanes(LANES), kind(None))
        return Lanes(self, value if kind == _VECTOR else self.ir.sitofp(value, _VECTOR))

    def store(
        self,
        lanes: "Lanes",
        address: Any,
        access: Access = "contiguous",
        mask: Any = None,
        stride: Any = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        kind, value = ir.VectorType(ELEMENTS[dtype], LANES), lanes.value
        if dtype == torch.bool:
            value = self.ir.zext(lanes.is_true, kind)
        elif dtype == torch.int64:
            value = self.ir.fptosi(value, kind)
        if access == "contiguous" and mask is None:
            self.ir.store(value, self.ir.inttoptr(address, kind.as_pointer()), align=1)
        else:
            name, place = self._masked("store" if access == "contiguous" else "scatter", kind, address, stride)
            self.call(name, ir.VoidType(), value, place, INT32(1), mask or self.first_lanes(LANES))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.ir.call(self._module.globals.get(name) or ir.Function(self._module, signature, name), arguments)

    def finish(self) -> int:
        """The address of the compiled code."""
        self.ir.ret_void()
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(binding.get_host_cpu_name(), _FEATURES.flatten(), opt=1, jit=True)
        _ENGINES.append(engine := binding.create_mcjit_compiler(binding.parse_assembly(str(self._module)), machine))
        engine.finalize_object()
        address: int = engine.get_function_address("kernel")
        return address

    def _splat(self, scalar: Any) -> Any:
        first = self.ir.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, INT32(0))
        return self.ir.shuffle_vector(first, first, ir.VectorType(INT32, LANES)(None))

    def _masked(self, verb: str, kind: Any, address: Any, stride: Any) -> tuple[str, Any]:
        """The name of a masked load, store, gather or scatter, and its pointer or pointers."""
        name, pointer = f"llvm.masked.{verb}.v{LANES}{kind.element.intrinsic_name}", kind.element.as_pointer()
        if verb in ("load", "store"):
            return f"{name}.p0", self.ir.inttoptr(address, pointer)
        offsets = self.ir.mul(ir.VectorType(INT64, LANES)(list(range(LANES))), self._splat(stride))
        addresses = self.ir.add(self._splat(address), offsets)
        return f"{name}.v{LANES}p0", self.ir.inttoptr(addresses, ir.VectorType(pointer, LANES))


class Lanes:
    """A vector of float32 in a kernel, with Python's operators. Comparisons give 0 or 1."""

    def __init__(self, kernel: Kernel, value: Any, is_true: Any = None) -> None:
        self.kernel, self.value, self._is_true = kernel, value, is_true

    @property
    def is_true(self) -> Any:
        return self._is_true or self.kernel.ir.fcmp_unordered("!=", self.value, _VECTOR(None))

    def like(self, other: "Lanes | float") -> "Lanes":
        return other if isinstance(other, Lanes) else Lanes(self.kernel, _VECTOR([float(other)] * LANES))

    def where(self, if_true: "Lanes | float", if_false: "Lanes | float") -> "Lanes":
        chosen = self.kernel.ir.select(self.is_true, self.like(if_true).value, self.like(if_false).value)
        return Lanes(self.kernel, chosen)

    def intrinsic(self, name: str, *others: "Lanes | float") -> "Lanes":
        values = [self.like(each).value for each in (self, *others)]
        return Lanes(self.kernel, self.kernel.call(f"llvm.{name}.v{LANES}f32", _VECTOR, *values))

    def shuffled(self, other: "Lanes", order: Sequence[int]) -> "Lanes":
        """Indices from `LANES` on are of `other`."""
        indices = ir.VectorType(INT32, LANES)(list(order))
        return Lanes(self.kernel, self.kernel.ir.shuffle_vector(self.value, other.value, indices))

    def low_bits_as_exponent(self) -> "Lanes":
        build, integers = self.kernel.ir, ir.VectorType(INT32, LANES)
        return Lanes(
            self.kernel, build.bitcast(build.shl(build.bitcast(self.value, integers), integers([23] * LANES)), _VECTOR)
        )

    def compare(self, relation: str, other: "Lanes | float") -> "Lanes":
        """False with a NaN, except for `!=`."""
        build = self.kernel.ir
        compare = build.fcmp_unordered if relation == "!=" else build.fcmp_ordered
        is_true = compare(relation, self.value, self.like(other).value)
        return Lanes(self.kernel, build.uitofp(is_true, _VECTOR), is_true)

    def _arithmetic(self, name: str, is_reflected: bool, other: "Lanes | float") -> "Lanes":
        values = [self.value, self.like(other).value]
        return Lanes(self.kernel, getattr(self.kernel.ir, name)(*(values[::-1] if is_reflected else values)))

    __add__ = __radd__ = partialmethod(_arithmetic, "fadd", False)
    __mul__ = __rmul__ = partialmethod(_arithmetic, "fmul", False)
    __sub__, __rsub__ = partialmethod(_arithmetic, "fsub", False), partialmethod(_arithmetic, "fsub", True)
    __truediv__, __rtruediv__ = partialmethod(_arithmetic, "fdiv", False), partialmethod(_arithmetic, "fdiv", True)
    __lt__, __gt__ = partialmethod(compare, "<"), partialmethod(compare, ">")


def _integer(value: Any) -> Any:
    return INT64(value) if isinstance(value, int) else value


@cache
def interpreter() -> Callable[[int], None]:
    """A kernel whose arguments are a count and the address of a table, with a kernel and its arguments in each row."""
    kernel = Kernel()
    count, calls = kernel.arguments(2)

    def call(index: Any) -> None:
        code, arguments = (
            kernel.integer_at(kernel.offset(kernel.offset(calls, index, 16), part, 8)) for part in (0, 1)
        )
        kernel.ir.call(kernel.ir.inttoptr(code, kernel.ir.function.ftype.as_pointer()), [arguments])

    kernel.loop(count, 1, call)
    return ctypes.CFUNCTYPE(None, ctypes.c_int64)(kernel.finish())
