"""Runs the GPU path without a GPU.

`SimulatedGpu` runs it on meta tensors, which have shapes and no values, and records what it asks of the device.
`Tape` stands in for a CUDA graph on a CPU, where Triton's interpreter computes the values.
"""

import weakref
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from relax_backends.kernels import loading
from relax_backends.kernels.cuda.kernels import CudaKernels
from relax_backends.kernels.graphs import Graphs
from relax_backends.model import adapters, policy

aten = torch.ops.aten
META = torch.device("meta")
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
"""What a block may have: the least on any GPU from Ampere on, and on Hopper."""


def on_meta(spec, **changes):
    return replace(spec, **{"device": META, "dtype": torch.bfloat16, "kernels": "cuda", **changes})


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


@cache
def _binder(kernel, capability):
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return backend, create_function_from_signature(kernel.signature, kernel.params, backend)


@dataclass(frozen=True)
class Call:
    name: str
    shapes: tuple


class SimulatedGpu(TorchDispatchMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.calls = []
        """Each operation on the device, kernel launch, copy from or to the host, and graph replay."""
        self.graphs = []
        """The calls in each captured graph."""
        self.compiled = {}
        """A launch of each variant that Triton would compile, under the key that Triton would cache it by."""
        self.in_use = self.peak = 0
        self._storages = weakref.WeakSet()
        monkeypatch.setattr(
            JITFunction, "run", lambda kernel, *args, **options: self._launch(kernel, *args, **options)
        )
        monkeypatch.setattr(Graphs, "capture", lambda _, run: self._capture(run))
        monkeypatch.setattr(loading, "_checked", lambda *_: CudaKernels())
        monkeypatch.setattr(policy, "load_module", _without_weights)
        monkeypatch.setattr(policy, "add_adapters", _add_adapters_without_weights)

    def taken(self):
        """The calls since the last time."""
        calls, self.calls = self.calls, []
        return calls

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, inputs = kwargs or {}, tensors_in(args, kwargs)
        if operation in (aten._local_scalar_dense.default, aten.item.default) and args[0].is_meta:
            self.calls.append(Call("to host", ((),)))
            return 1.0
        if operation.overloadpacket in (aten._to_copy, aten.to) and args[0].is_meta and _names_the_cpu(args, kwargs):
            # Read as tokens, these differ from one row to the next.
            self.calls.append(Call("to host", (tuple(args[0].shape),)))
            return (2 + torch.arange(args[0].shape[-1]) % 90).expand(args[0].shape).to(args[0].dtype)
        result = operation(*args, **kwargs)
        outputs = [tensor for tensor in tensors_in(result) if tensor.is_meta]
        aliases = {id(tensor.untyped_storage()) for tensor in inputs}
        is_view = operation.is_view and all(id(tensor.untyped_storage()) in aliases for tensor in outputs)
        if outputs and not is_view:
            name = "from host" if any(tensor.is_cpu and tensor.ndim for tensor in inputs) else str(operation)
            self.calls.append(Call(name, tuple(tuple(tensor.shape) for tensor in inputs)))
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage not in self._storages:
                self._storages.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change):
        self.in_use += change
        self.peak = max(self.peak, self.in_use)

    def _launch(self, kernel, *args, grid, warmup, **kwargs):
        _, specialization, options = _binder(kernel, 90)[1](*(pointers := list(map(_as_pointer, args))), **kwargs)
        self.compiled.setdefault((kernel.__name__, str(specialization), str(options)), (kernel, pointers, kwargs))
        assert all(tensor.is_contiguous() for tensor in tensors_in(args)), kernel.__name__
        assert min(grid) > 0, kernel.__name__
        assert max(grid[1:], default=0) < 2**16, kernel.__name__
        self.calls.append(Call(kernel.__name__, (grid, *(tuple(tensor.shape) for tensor in tensors_in(args)))))

    def _capture(self, run):
        outside, self.calls = self.calls, []
        output = run()
        self.graphs.append(self.calls)
        self.calls = outside

        def replay():
            self.calls.append(Call("replay", ()))
            return output

        return replay


def _as_pointer(argument):
    """All that Triton reads of a tensor. It does not keep the tensor alive."""
    if not isinstance(argument, torch.Tensor):
        return argument
    address = argument.storage_offset() * argument.itemsize
    return SimpleNamespace(dtype=argument.dtype, data_ptr=lambda: address)


def _names_the_cpu(args, kwargs):
    return any(isinstance(value, torch.device) and value.type == "cpu" for value in (*args[1:], *kwargs.values()))


def _without_weights(spec, dtype):
    module = spec.skeleton
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)
    return module


def _add_adapters_without_weights(spec, module, dtype):
    with META:
        adapters._inject(spec, module)
    for parameter in policy.trained_parameters(module).values():
        parameter.data = parameter.data.to(dtype)


def names(calls):
    return Counter(call.name for call in calls)


def compile_for(capability, kernel, args, kwargs):
    """What Triton would compile for this launch on a GPU of that compute capability."""
    backend, bind = _binder(kernel, capability)
    options, signature, constants, attributes = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target=backend.target, options=options.__dict__)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, a replay repeats the recorded operations on the recorded tensors, and nothing else."""

    recording = None

    def __init__(self):
        super().__init__()
        self.steps = []

    @classmethod
    def install(cls, monkeypatch):
        from triton.runtime.interpreter import InterpretedFunction

        interpret = InterpretedFunction.run

        def launch(*args, **kwargs):
            tape, cls.recording = cls.recording, None
            interpret(*args, **kwargs)
            if tape is not None:
                tape.steps.append((interpret, args, kwargs, None))
            cls.recording = tape

        monkeypatch.setattr(InterpretedFunction, "run", launch)
        monkeypatch.setattr(Graphs, "capture", lambda _, run: cls().capture(run))

    def capture(self, run):
        Tape.recording = self
        with self:
            output = run()
        Tape.recording = None

        def replay():
            for operation, args, kwargs, recorded in self.steps:
                for target, value in zip(tensors_in(recorded), tensors_in(operation(*args, **kwargs)), strict=True):
                    if target.data_ptr() != value.data_ptr():
                        target.copy_(value)
            return output

        return replay

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if Tape.recording is self:
            assert tensors_in(result), f"{operation} returns a value to the host."
            self.steps.append((operation, args, kwargs or {}, result))
        return result
