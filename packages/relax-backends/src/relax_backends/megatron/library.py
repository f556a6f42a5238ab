"""All that this package takes from Megatron Core, imported without its notices about optional parts."""
# mypy: implicit-reexport
# ruff: noqa: F401

import logging
import warnings

from relax_core import InputError

logging.getLogger("megatron").setLevel(logging.ERROR)
with warnings.catch_warnings(action="ignore"):
    try:
        from megatron.core import parallel_state, tensor_parallel
    except ModuleNotFoundError as error:
        raise InputError(
            f"train_backend: Megatron Core cannot be imported ({error}). "
            "Run `make backends`, or name an interpreter that has it with --megatron-python."
        ) from error
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.extensions.transformer_engine import HAVE_TE
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.ssm.gated_delta_net import HAVE_FLA, GatedDeltaNet, GatedDeltaNetSubmodules, gdn
    from megatron.core.ssm.gated_delta_net import common as gdn_common
    from megatron.core.transformer import ModuleSpec, TransformerConfig
    from megatron.core.transformer.moe import token_dispatcher
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
# Its later warnings are about how it calls torch and itself, which no user can act on.
warnings.filterwarnings("ignore", module=r"megatron\.")
warnings.filterwarnings("ignore", r"GPTModel was called without `pg_collection`")
warnings.filterwarnings("ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor` is deprecated")
