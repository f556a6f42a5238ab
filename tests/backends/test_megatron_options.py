"""Settings that pass through to Megatron are checked with no process group."""

import pytest

from relax_core import InputError

pytestmark = pytest.mark.backends


@pytest.fixture
def options():
    from relax_backends.megatron import options

    return options


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"overlap_grad_reduse": True}, "Did you mean 'overlap_grad_reduce'"),
        ({"zzzz": 1}, "the fields of TransformerConfig"),
        ({"num_layers": 3}, "architecture"),
        ({"tensor_model_parallel_size": 2}, "--tensor-model-parallel-size"),
        ({"clip_grad": 2}, "--clip-grad"),
        ({"attention_dropout": 0.1}, "differ from the engine's"),
        ({"moe_expert_capacity_factor": 1.0}, "differ from the engine's"),
        ({"moe_aux_loss_coeff": 0.01}, "router losses"),
        ({"bucket_size": "large"}, "bucket_size cannot be 'large'"),
        ({"attention_backend": "flush"}, "Did you mean 'flash'"),
        ({"timers": "print"}, "timers cannot be"),
    ],
)
def test_options_refuse_a_mistake_by_name(options, given, message):
    with pytest.raises(InputError, match=message):
        options.check_options(given)


@pytest.mark.filterwarnings("ignore:full scope is deprecated")
def test_options_take_megatrons_types(options):
    given = {"attention_backend": "flash", "recompute_modules": ["moe"], "moe_router_dtype": "fp64", "bucket_size": 9}
    options.check_options(given)
    ours = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 1, "moe_router_dtype": "fp32"}
    config = options.configured(options.TransformerConfig, ours, given)
    assert (config.attention_backend.name, config.moe_router_dtype) == ("flash", "fp64")
