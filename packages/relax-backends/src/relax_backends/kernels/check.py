"""Compares each tuned kernel with its reference form, on a small input of a model's own widths."""

from collections.abc import Iterator, Sequence

import torch

from relax_backends.kernels.cases import Case, Inputs, Shapes, cases, matmuls
from relax_backends.kernels.reference import Kernels
from relax_core import RunError

USE_THE_REFERENCE = "To run without it, more slowly, set --kernels reference."


def kernel_errors(kernels: Kernels, shapes: Shapes, *, trains: bool = True) -> Iterator[tuple[str, float]]:
    """Each kernel's name, and the largest relative error of its outputs."""
    return _errors(kernels, shapes, [("matmuls", matmuls)] * (kernels.name == "cpu") + cases(shapes, trains=trains))


def _errors(kernels: Kernels, shapes: Shapes, listed: Sequence[tuple[str, Case]]) -> Iterator[tuple[str, float]]:
    for name, case in listed:
        with torch.enable_grad():
            expected = case(Kernels(), Inputs(shapes, for_reference=True))
            try:
                actual = [part.detach().cpu().float() for part in case(kernels, Inputs(shapes, for_reference=False))]
            except Exception as error:
                cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
                message = f"The {kernels.name} kernel for {name} cannot run here: {cause}\n{USE_THE_REFERENCE}"
                raise RunError(message) from error
        errors = [
            (own - other.detach()).norm() / other.detach().norm() for own, other in zip(actual, expected, strict=True)
        ]
        yield name, float(torch.stack(errors).max())


def require_agreement(kernels: Kernels, shapes: Shapes, *, trains: bool) -> None:
    _require_small(kernels, shapes, kernel_errors(kernels, shapes, trains=trains))


def require_matmuls_agree(kernels: Kernels) -> None:
    """For a CPU, whatever the model is. The log-probs' kernels are checked with them."""
    shapes = Shapes(hidden=64, vocabulary=300, layers=(), dtype=torch.float32, device=torch.device("cpu"))
    log_probs = [(name, case) for name, case in cases(shapes, trains=True) if name.startswith("log-probs")]
    _require_small(kernels, shapes, _errors(kernels, shapes, [("matmuls", matmuls), *log_probs]))


def _require_small(kernels: Kernels, shapes: Shapes, errors: Iterator[tuple[str, float]]) -> None:
    for name, error in errors:
        if not error <= shapes.tolerance:
            raise RunError(
                f"The {kernels.name} kernel for {name} differs from its reference by {error:.2g}, and "
                f"{shapes.tolerance:g} is allowed. {USE_THE_REFERENCE}"
            )
