"""Opens the form of the kernels that a model runs with."""

from functools import cache

from relax_backends.kernels.cases import Shapes
from relax_backends.kernels.check import require_agreement, require_matmuls_agree
from relax_backends.kernels.reference import Kernels
from relax_backends.model.spec import ModelSpec


def kernels_named(name: str) -> Kernels:
    """Each tuned form imports its compiler, so only the one that is used is imported."""
    if name == "cuda":
        from relax_backends.kernels.cuda.kernels import CudaKernels

        return CudaKernels()
    if name == "cpu":
        from relax_backends.kernels.cpu.kernels import CpuKernels

        return CpuKernels()
    return Kernels()


def load_kernels(spec: ModelSpec, *, trains: bool) -> Kernels:
    """The spec's kernels, once each has agreed with its reference at this model's shapes."""
    return Kernels() if spec.kernels == "reference" else _checked(spec.kernels, Shapes.of(spec), trains)


def load_matmuls(spec: ModelSpec) -> Kernels:
    """For the plain path, which uses no other kernel but the log-probs'. A GPU's matmuls are torch's own."""
    return _checked_matmuls() if spec.kernels == "cpu" else Kernels()


@cache
def _checked_matmuls() -> Kernels:
    require_matmuls_agree(kernels := kernels_named("cpu"))
    return kernels


@cache
def _checked(name: str, shapes: Shapes, trains: bool) -> Kernels:
    require_agreement(kernels := kernels_named(name), shapes, trains=trains)
    return kernels
