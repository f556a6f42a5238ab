"""Start SGLang with our sampler and media: `python serve.py server FLAGS`, or `python serve.py router FLAGS`."""

import os
import runpy
import select
import signal
import sys
from importlib import import_module
from typing import Any

_MODULES = {"server": "sglang.launch_server", "router": "sglang_router.launch_router"}


def _end_with_owner() -> None:
    """Fork a watcher that kills this process group once its leader dies, or its owner's end of stdin closes.

    A parent-death signal would not do: it follows the thread that started us, and reaches no grandchildren.
    """
    leader = os.getpid()
    if os.fork():
        return
    try:
        while os.getppid() == leader and not select.select([0], [], [], 0.2)[0]:
            pass
    finally:
        os.killpg(leader, signal.SIGKILL)


def _allow_disaggregation_without_gpu() -> None:
    """A prefill server would pass its cache's indices on through pinned memory and a CUDA event."""
    if "--disaggregation-mode" in sys.argv and not import_module("torch").cuda.is_available():
        import_module("sglang.srt.disaggregation.mooncake.conn").MooncakeKVSender.supports_host_tensor_indices = False


def _return_experts_without_gpu() -> None:
    """SGLang would keep the routed experts in memory that is registered with CUDA."""
    if not (torch := import_module("torch")).cuda.is_available():
        capturer: Any = import_module("sglang.srt.state_capturer.base")
        capturer.ALLOC_MEMORY_FUNCS = {"cpu": lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)}


def _encode_audio_separately() -> None:
    """SGLang stacks the audio clips of a batch, which fails unless they are equally long."""
    embedding: Any = import_module("sglang.srt.managers.mm_utils")
    original, torch = embedding.get_embedding_and_mask, import_module("torch")

    def separately(*, data_embedding_func: Any, **options: Any) -> Any:
        def encode(items: list[Any]) -> Any:
            if items[0].is_audio() and len(items) > 1:
                return torch.cat([data_embedding_func([item]) for item in items])
            return data_embedding_func(items)

        return original(data_embedding_func=encode, **options)

    embedding.get_embedding_and_mask = separately


if __name__ == "__main__":
    import_module("supported_sglang").require()
    os.environ["SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE"] = "relax_media"
    if os.environ.pop("RELAX_SGLANG_OWNED", None):
        _end_with_owner()
    # This file stays the main module, which is what SGLang's workers import first when they are spawned.
    runpy.run_module(_MODULES[sys.argv.pop(1)], run_name="__main__")
elif __name__ == "__mp_main__":
    # Import in the same order as a normal start, because SGLang's modules have circular imports.
    import_module(_MODULES["server"])
    import_module("sglang.srt.managers.scheduler")
    import_module("seeded_sampler").install()
    _allow_disaggregation_without_gpu()
    _return_experts_without_gpu()
    _encode_audio_separately()
    import_module("mistral_config").install()
    import_module("gemma3_files").install()
    if not import_module("torch").cuda.is_available():
        import_module("qwen3_5_on_cpu").install()
