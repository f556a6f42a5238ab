"""The C that torch functions become, against torch itself, and the C's own maths against numpy's in float64."""

import ctypes
import math
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from c_example import STRICT_GCC, require_gcc
from gsp_agents.c_export.constants import Constants, quantised
from gsp_agents.c_export.lowering import lowered
from gsp_agents.c_export.source import c_function, c_source
from gsp_agents.c_export.trace import UnsupportedError

SHAPE, GUARD = (2, 4, 6), 64


def changed_in_place(x):
    x[:, 0] = 1
    x[..., 1:3] *= x[..., 3:5]
    x[x < -1] = 7
    x[:, [1, 3]] = x[:, [2, 1]].relu_()
    return x


def with_weights(module, call=lambda module, x: module(x)):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.eval().state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if name == "running_var" else -1, 1, generator=generator)
    return lambda x: call(module, x)


def all_of(*results):
    return torch.cat([each.flatten().float() for each in results])


def recurrent(module, x):
    outputs, state = module(x)
    return all_of(outputs, *(state if isinstance(state, tuple) else [state]))


ACTIVATIONS = "relu relu6 elu selu celu gelu silu mish softplus softsign leaky_relu hardtanh hardswish logsigmoid"
CASES = {
    "arithmetic": lambda x: all_of(2 - x, x.neg().neg(), x / 3 - -1.5, 1 / x, torch.add(x, x[0], alpha=3), x * 1 + 0),
    "powers": lambda x: all_of(x**2, x**3, x**-2, x.abs() ** 0.5, x.abs() ** 1.7, 2**x, x.abs().rsqrt()),
    "rounding": lambda x: all_of(x.floor(), x.ceil(), x.sign(), x.frac(), x.round(decimals=1), x % -0.7, x // 0.3),
    "angles": lambda x: all_of(x.atan(), x.tanh().asin(), x.tanh().acos(), x.hypot(x[0]), x.deg2rad().tan()),
    "integers": lambda x: all_of((n := (3 * x).long()) // 2, n % 3, n / 2, n * n, n.div(2, rounding_mode="trunc")),
    "bytes": lambda x: (x.clamp(-1, 1) * 127).round().to(torch.int8).float() / 127,
    "wrapping": lambda x: all_of(*((9e4 * x).long().to(each) for each in (torch.int8, torch.uint8, torch.int16))),
    "truths": lambda x: all_of((a := x > 0) & (b := x < 1), a | ~b, a ^ b, a + b, a * b, a / (b + 1), x.bool()),
    "choices": lambda x: all_of(x.where(x > 0, -math.inf).exp(), x.masked_fill(x < 0, 2), x.clamp(x[0], x[1] + 9)),
    "not_finite": lambda x: all_of((y := x.log()).isnan(), y.isfinite(), y.nan_to_num(), y.argmax(2), y.amax(1)),
    "views": lambda x: all_of(x.permute(2, 0, 1).reshape(3, -1).sin().T, (x + 1)[:, ::2, 1], x.mT.flatten(1) * 2),
    "broadcasts": lambda x: x[:, :1].cos().expand(3, 2, 4, 6) * x[0, 0, 0] + torch.arange(4.0)[:, None],
    "joins": lambda x: all_of(torch.stack(x.unbind(1)[::-1], 2), torch.cat([*x.split(4, 2), x[..., :0], x > 0], 2)),
    "padding": lambda x: all_of(functional.pad(x, (2, -1, 0, 1), value=3), functional.pad(x, (1, 2), "reflect")),
    "known_indices": lambda x: all_of(x[:, [3, 0], [1, 1]], x[1].flip(0), x.roll(2, 2), x.repeat(1, 2, 1)),
    "varying_indices": lambda x: all_of(x.gather(1, (n := x.argmin(1, True))), x[:, n[0, 0] - 4], x[n % 2, n]),
    "tables": with_weights(nn.Embedding(6, 3), lambda module, x: module(x.argmax(2))),
    "totals": lambda x: all_of(x.sum(), x.sum((0, 2)), x.mean(1, True), x.prod(2), x.cumsum(1), x[:1].sum(0)),
    "extremes": lambda x: all_of(*x.max(1), *x.min(2, True), x.max(), x.argmax(), x.round().argmax(2), x.min(x[0])),
    "spreads": lambda x: all_of(x.var(2), x.std(), x.norm(dim=1), x.logsumexp(2), (x > 1).any(2), (x > -1).all(1)),
    "softmax": lambda x: all_of(x.softmax(1), x.log_softmax(2), functional.normalize(x, dim=2)),
    "products": lambda x: all_of(x @ x.mT, x[0] @ x[1].T, x[0] @ x[1, 0], torch.eye(4).flip(0) @ x[0]),
    "activations": lambda x: all_of(*(getattr(functional, name)(3 * x) for name in ACTIVATIONS.split())),
    "in_place": changed_in_place,
    "constant": lambda x: torch.ones_like(x) * torch.arange(6),
    "linear": with_weights(nn.Linear(4, 5), lambda module, x: all_of(module(x.mT), module(x[0, :, 0]))),
    "layer_norm": with_weights(nn.LayerNorm(6)),
    "batch_norm": with_weights(nn.BatchNorm1d(4)),
    "conv1d": with_weights(nn.Conv1d(4, 6, 2, stride=2, padding=2, dilation=2, groups=2)),
    "conv2d": with_weights(nn.Conv2d(2, 3, (3, 2), padding=(1, 0), bias=False)),
    "lstm": with_weights(nn.LSTM(6, 3, 2, batch_first=True), recurrent),
    "two_way_lstm": with_weights(nn.LSTM(6, 3, 2, bias=False, bidirectional=True), recurrent),
    "gru": with_weights(nn.GRU(6, 3), recurrent),
    "lstm_cell": with_weights(nn.LSTMCell(6, 3), lambda module, x: all_of(*module(x[0]))),
    "transformer": with_weights(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)),
    "causal_attention": lambda x: functional.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
}

RNG = np.random.default_rng(0)
SPECIAL = [0, -0.0, 1, -1, 0.5, -1.5, 2.5, 1e-42, 1e-20, 88.7, -100, 3e38, np.inf, -np.inf, np.nan]
NUMBERS = np.float32(
    [*SPECIAL, *RNG.uniform(-8, 8, 2000), *RNG.choice([-1, 1], 2000) * 10 ** RNG.uniform(-9, 3.5, 2000)]
)
PAIRS = np.stack([NUMBERS, RNG.permutation(NUMBERS)])
PAIRS[:, -(len(SPECIAL) ** 2) :] = np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1))
OF_ONE = {name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sin", "cos")}
OF_ONE |= {"erf": np.vectorize(math.erf), "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
OF_TWO = {"atan2": np.arctan2}
EXACT = {"floor": np.floor, "round": np.round, "trunc": np.trunc, "fmod": np.fmod, "remainder": np.remainder}
MATHS = {
    name: lambda x, name=name: getattr(torch, name)(*x[: 1 + (name in ("atan2", "fmod", "remainder"))])
    for name in OF_ONE | OF_TWO | EXACT
}


def built(functions, folder, *, int8=False):
    """`functions` maps names to a function and its input's shape. Each becomes a function of a numpy array."""
    require_gcc()
    constants = Constants({}, int8=int8)
    graphs = {
        name: lowered(lambda x, function=function: {"y": function(x)}, {"x": shape}, constants)
        for name, (function, shape) in functions.items()
    }
    texts = [
        c_function(
            f"float *run_{name}(const float *x, float *scratch)",
            ["(void)x;", *graph.lines, f"return {graph.outputs['y'].pointer};"],
        )
        for name, graph in graphs.items()
    ]
    (folder / "cases.c").write_text(c_source(texts, constants))
    subprocess.run([*STRICT_GCC, "-shared", "-fPIC", "cases.c", "-o", "cases.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "cases.so"))

    def run(name, x):
        graph, function = graphs[name], library[f"run_{name}"]
        scratch = np.full(graph.scratch + GUARD, 12345, np.float32)
        function.restype = ctypes.POINTER(ctypes.c_float)
        result = np.ctypeslib.as_array(function(x.ctypes, scratch.ctypes), [graph.outputs["y"].layout.numel()])
        assert (scratch[-GUARD:] == 12345).all()
        return result.reshape(graph.outputs["y"].layout.shape).copy()

    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    functions = {name: (case, SHAPE) for name, case in CASES.items()}
    return built(functions | {name: (each, PAIRS.shape) for name, each in MATHS.items()}, tmp_path_factory.mktemp("c"))


@pytest.mark.parametrize("name", CASES)
def test_c_operators_compute_as_torch_does(run, name):
    for x in np.random.default_rng(0).standard_normal((5, *SHAPE), np.float32):
        with torch.no_grad():
            expected = CASES[name](torch.tensor(x)).numpy()
        np.testing.assert_allclose(run(name, x), expected, rtol=2e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", MATHS)
def test_c_operators_need_no_libm_to_be_accurate(run, name):
    reference = (OF_ONE | OF_TWO | EXACT)[name]
    with np.errstate(all="ignore"):
        expected = reference(*PAIRS.astype(np.float64)[: getattr(reference, "nin", 1)]).astype(np.float32)
    found, is_wave = run(name, PAIRS), name in ("sin", "cos")
    if is_wave:  # No angle is that large, and a float32 cannot tell one turn from the next there.
        found, expected = found[PAIRS[0] != np.float32(3e38)], expected[PAIRS[0] != np.float32(3e38)]
    tolerances = {"rtol": 0} if name in EXACT else {"rtol": 1e-6, "atol": 2e-7 if is_wave else 1e-38}
    np.testing.assert_allclose(found, expected, **tolerances)


def test_c_operators_in_int8_err_by_half_a_step_of_each_row_at_most(tmp_path):
    layer = nn.Linear(50, 4).requires_grad_(False)
    layer.weight *= torch.tensor([1000, 1, 0.001, 0])[:, None]
    layer.bias.zero_()
    stored = built({"layer": (layer, (50, 50))}, tmp_path, int8=True)("layer", np.eye(50, dtype=np.float32)).T
    steps = layer.weight.abs().amax(dim=1, keepdim=True).numpy() / 127
    errors = np.abs(stored - layer.weight.numpy())
    assert (errors <= 0.501 * steps).all()
    assert (errors.max(axis=1, keepdims=True) >= 0.3 * steps).all()
    assert quantised(layer.weight)[0].abs().amax(dim=1).tolist() == [127, 127, 127, 0]


def test_c_operators_reuse_scratch_and_keep_an_lstm_in_a_loop():
    def size(function, *shape):
        graph = lowered(lambda x: {"y": function(x)}, {"x": shape}, Constants({}))
        return len(graph.lines), graph.scratch

    deep, lstm = nn.Sequential(*(nn.Linear(10, 10) for _ in range(30))), nn.LSTM(3, 4, batch_first=True)
    assert size(deep, 1, 10)[1] == 20
    assert size(lambda x: lstm(x)[0], 1, 500, 3)[0] == size(lambda x: lstm(x)[0], 1, 2, 3)[0]


COUNT = torch.zeros(1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, "branches on a tensor's value"),
        (lambda x: torch.tensor(x.tolist()), "takes a tensor's values out of torch"),
        (lambda x: torch.from_numpy(np.sin(x.numpy())), "takes a tensor's values out of torch"),
        (lambda x: x + torch.randn(6), "draws random numbers"),
        (lambda x: x + COUNT.add_(1), "changes a tensor that outlives the step"),
        (lambda x: COUNT.add_(x[0, 0, :1]), "changes a tensor that outlives the step"),
        (lambda x: x[x > 0], "aten.index.Tensor with indices that vary"),
        (lambda x: x.sort().values, "aten.sort"),
        (lambda x: x.half(), "computes in torch.float16"),
        (lambda x: x.to(torch.uint8) + 200, "computes in torch.uint8"),
        (lambda x: x.long() & 3, "bitwise_and"),
        (lambda x: x.long() * 2654435761, "integers beyond 16,777,216"),
    ],
)
def test_c_operators_refuse_what_would_come_out_wrong(function, cause):
    with pytest.raises(UnsupportedError, match=cause):
        lowered(lambda x: {"y": function(x)}, {"x": SHAPE}, Constants({}))
    assert COUNT == 0
