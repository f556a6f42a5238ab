"""Patches the few CUDA calls that Megatron makes even on a CPU. They stay patched until the process ends."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, distributed

from relax_backends.megatron.library import HybridDeviceOptimizer, tensor_parallel, token_dispatcher


class _Stream:
    """A stream or event that does nothing, since CPU operations are synchronous."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def record_event(self, *_: Any) -> "_Stream":
        return self

    wait = wait_stream = wait_event = synchronize = record_event


@cache
def patch_cuda_calls() -> None:
    assert not torch.cuda.is_available()
    replacements: dict[Any, dict[str, Any]] = {
        torch.cuda: {
            "current_device": lambda: "cpu",
            "synchronize": _no_op,
            "is_current_stream_capturing": lambda: False,
            "current_stream": _Stream,
            "Stream": _Stream,
            "stream": nullcontext,
        },
        torch: {name: _on_host(getattr(torch, name)) for name in ("zeros", "ones", "tensor")},
        distributed: {"all_gather": _uneven_all_gather(distributed.all_gather)},
        Tensor: {"cuda": lambda tensor, *_, **__: tensor},
        # The optimizers tell a parameter's precision by the name of its CUDA type.
        torch.nn.Parameter: {"type": _cuda_type},
        # Nothing here is random, as dropout is off and the weights are loaded.
        tensor_parallel.random: {"_get_cuda_rng_state": _no_op, "_set_cuda_rng_state": _no_op},
        tensor_parallel.random.CudaRNGStatesTracker: {"fork": lambda *_, **__: nullcontext()},
        token_dispatcher: {"maybe_move_tensor_to_cpu": _already_on_host},
        HybridDeviceOptimizer: {
            "_get_sub_optimizer_param_groups": _as_if_on_gpu(HybridDeviceOptimizer._get_sub_optimizer_param_groups)
        },
    }
    for owner, attributes in replacements.items():
        for name, replacement in attributes.items():
            setattr(owner, name, replacement)
    # Megatron compiles its small functions, which on a CPU takes a C++ compiler and minutes.
    torch.compiler.set_stance("force_eager")


def _no_op(*_: Any, **__: Any) -> None:
    pass


def _on_host(create: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(create)
    def created(*args: Any, **options: Any) -> Tensor:
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        options.pop("pin_memory", None)
        return create(*args, **options)

    return created


def _uneven_all_gather(all_gather: Callable[..., Any]) -> Callable[..., Any]:
    """Ranks that share an expert gather unequal numbers of tokens, which NCCL allows and gloo does not."""

    @wraps(all_gather)
    def gathered(tensor_list: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
        if async_op or all(part.shape == tensor.shape for part in tensor_list):
            return all_gather(tensor_list, tensor, group, async_op)
        tensor_list[distributed.get_rank(group)].copy_(tensor)
        for rank, part in enumerate(tensor_list):
            distributed.broadcast(part, group=group, group_src=rank)
        return None

    return gathered


def _as_if_on_gpu(divide: Callable[..., Any]) -> Callable[..., Any]:
    """The offloading optimizer tells its host copies, which it pins, from the other tensors by `is_cuda`."""

    def pinned(tensor: Tensor) -> Tensor:
        vars(tensor)["is_host_copy"] = True
        return tensor

    @wraps(divide)
    def divided(*args: Any) -> Any:
        patched: Any = Tensor
        patched.pin_memory, patched.is_cuda = pinned, property(lambda tensor: "is_host_copy" not in vars(tensor))
        try:
            return divide(*args)
        finally:
            del patched.pin_memory, patched.is_cuda

    return divided


def _cuda_type(parameter: Tensor, *args: Any, **options: Any) -> Any:
    result: Any = Tensor.type(parameter, *args, **options)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _already_on_host(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return value.numpy() if as_numpy and isinstance(value, Tensor) else value
