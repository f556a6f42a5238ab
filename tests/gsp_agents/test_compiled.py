import copy
import ctypes
import io
import math
import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from llvmlite import binding
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from gsp_agents import Actor, ActorConfig, TrainingLoop
from gsp_agents.compiled import Compiled, llvm
from gsp_agents.compiled.cpu_graph import _Calls
from gsp_agents.compiled.decompositions import DECOMPOSITIONS
from gsp_agents.compiled.elementwise import _kernel, elementwise
from gsp_agents.compiled.formulas import FORMULAS, IDENTITIES
from gsp_agents.compiled.matmul import PANEL_SHAPE, _tiles, _transpose, matmul
from gsp_agents.compiled.trace import tensors_in

aten, CPU = torch.ops.aten, torch.device("cpu")
GUARD = 12345.0
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 1e-9, -1e-9, 0.5, 3.0, -80.0, 88.5, 100.0, -100.0]


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


def fenced(count, at_end):
    """Floats that adjoin a page which cannot be read, so a kernel that passes that end crashes."""
    page = mmap.PAGESIZE
    size = math.ceil(4 * count / page) * page
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * page), dtype=torch.float32)
    for start in (0, page + size):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + start), ctypes.c_size_t(page), 0)
    return memory.narrow(0, (page + size) // 4 - count if at_end else page // 4, count)


def scattered(rng, shape):
    """Normal values with their axes in any order, and the memory that holds them, which has guards in the gaps."""
    strides, stride = [0] * len(shape), int(rng.choice([1, 1, 1, 2]))
    for axis in rng.permutation(len(shape)):
        strides[axis], stride = stride, stride * shape[axis] + int(rng.choice([0, 0, 3]))
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = fenced(span, at_end=rng.random() < 0.8).fill_(GUARD)
    return memory.as_strided(shape, strides).copy_(torch.randn(shape)), memory


def assert_guards_hold(tensor, memory):
    tensor.fill_(GUARD)
    assert (memory == GUARD).all()


def compile_(function):
    def named(*arguments):
        results = function(*arguments)
        return dict(enumerate(results if isinstance(results, tuple | list) else [results]))

    return Compiled(named, CPU, enabled=True)


def left_to_torch(compiled):
    return [each for graph in compiled._graphs.values() for each in graph.operations if callable(each.action)]


def check(function, *tensors, rtol=2e-5, atol=2e-5):
    """Traces it on other values, and compares a replay with torch in float64. Gives the operations left to torch."""
    compiled, values = compile_(lambda: function(*tensors)), [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.fill_(1 if tensor.is_floating_point() else 0)
    compiled()
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
    results = compiled()
    doubles = [each.double() if each.is_floating_point() else each.clone() for each in values]
    exact, single = (compile_(function)._function(*each) for each in (doubles, values))
    expected = {name: each.detach().to(single[name].dtype) for name, each in exact.items()}
    assert_close(results, expected, rtol=rtol, atol=atol, equal_nan=True)
    assert_close(list(tensors), values, rtol=rtol, atol=atol, equal_nan=True)
    return [str(each.action) for each in left_to_torch(compiled)]


def with_grads(function):
    def both(*tensors):
        leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors]
        result = function(*leaves)
        wanted = [each for each in leaves if each.requires_grad]
        return result, *torch.autograd.grad(result, wanted, result.detach() * 0.5 + 1)

    return both


ELEMENTWISE = {
    **{
        name: lambda a, b, name=name: getattr(torch, name)(a)
        for name in [
            "neg",
            "reciprocal",
            "sgn",
            "isnan",
            "logical_not",
            "exp",
            "expm1",
            "tanh",
            "sigmoid",
            "relu",
            "abs",
            "sqrt",
            "log",
            "sin",
            "cos",
            "floor",
        ]
    },
    **{
        name: getattr(torch, name)
        for name in [
            "mul",
            "div",
            "remainder",
            "maximum",
            "minimum",
            "eq",
            "ne",
            "lt",
            "le",
            "gt",
            "ge",
            "logical_and",
            "logical_or",
        ]
    },
    **{name: lambda a, b, name=name: getattr(torch, name)(a, b, alpha=3) for name in ("add", "sub", "rsub")},
    "copy": lambda a, b: (a.clone(), a.bool(), torch.full_like(a, 3), a.new_zeros(3), a.new_full([2], 4)),
    "lerp": lambda a, b: a.lerp(b, 0.25),
    "where": lambda a, b: torch.where(a > 0, a, b),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, -math.inf),
    "clamp": lambda a, b: (a.clamp(-0.5, 0.25), a.clamp(max=0), a.clamp(b, None), a.clamp(b, -b)),
    "elu": lambda a, b: aten.elu(a, 0.5, 2, 1.5),
    "elu_backward": lambda a, b: [aten.elu_backward(a.clamp(-2, 2), 0.5, 2, 0.5, r, b.sin()) for r in (True, False)],
    "tanh_backward": aten.tanh_backward,
    "sigmoid_backward": aten.sigmoid_backward,
    "threshold_backward": lambda a, b: aten.threshold_backward(a, b, 0.5),
}


@pytest.mark.parametrize("name", [name for name in FORMULAS if name != "adam" and "accumulate" not in name])
def test_compiled_kernel_of_each_formula_matches_torch(rng, name):
    special = torch.tensor(SPECIAL)
    first, second = (
        torch.cat([each.flatten(), 5 * torch.randn(333)]) for each in torch.meshgrid(special, special, indexing="ij")
    )
    exact = name not in ("add", "sub", "rsub", "lerp", "tanh_backward", "elu_backward")  # These cancel.
    assert not check(ELEMENTWISE[name], first, second, rtol=2e-6, atol=1e-37 if exact else 1e-5)


def test_compiled_kernels_keep_within_any_shape_and_strides(rng):
    for _ in range(150):
        shape = rng.choice([1, 2, 3, 7, 8, 16, 17, 33], rng.integers(0, 3)).tolist()
        shape += rng.integers(1, 4, rng.integers(0, 4)).tolist()
        (output, memory), (first, _) = scattered(rng, shape), scattered(rng, shape)
        second = scattered(rng, [size if rng.random() < 0.7 else 1 for size in shape])[0].expand(shape)
        _Calls(elementwise("mul", [output], [first, second]))()
        assert torch.equal(output, first * second)
        assert_guards_hold(output, memory)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_compiled_kernels_keep_within_tensors_of_other_types(rng, dtype):
    for count in (1, 7, 8, 15, 16, 17, 41):
        for step in (1, 3):
            memory = fenced(256, at_end=True).view(dtype).fill_(1)
            output, values = memory[-1 - (count - 1) * step :: step], (3 * torch.randn(count)).trunc()
            back = fenced(count, at_end=True)
            _Calls(elementwise("copy", [output], [values]) + elementwise("copy", [back], [output]))()
            assert torch.equal(back, values.to(dtype).float())
            output.fill_(1)
            assert (memory == 1).all()


@pytest.mark.parametrize("name", IDENTITIES)
def test_compiled_kernels_reduce_any_axes(rng, name):
    for case in range(40):
        shape = rng.permutation([rng.choice([1, 5, 16, 37]), *rng.integers(1, 5, case % 5)]).tolist()
        axes, source = [axis for axis in range(-len(shape), 0) if rng.random() < 0.5], scattered(rng, shape)[0]
        if case % 4 == 0:
            source[(-1,) * len(shape)] = SPECIAL[case % 3]
        assert not check(lambda x, axes=axes, keep=case % 2 == 0: getattr(x, name)(axes, keep), source)

        output, memory = scattered(rng, [1 if axis in axes else shape[axis] for axis in range(-len(shape), 0)])
        total = output.fill_(IDENTITIES[name]).expand(shape)
        _Calls(elementwise(f"accumulate_{name}", [total], [total, source]))()
        assert_close(output, getattr(source, name)(axes, True) if axes else source, equal_nan=True)
        assert_guards_hold(output, memory)


def test_compiled_kernels_multiply_any_matrices_whatever_the_panel_holds(rng):
    panel = fenced(math.prod(PANEL_SHAPE), at_end=True).view(PANEL_SHAPE)
    for case in range(200):
        rows, depth, columns = rng.choice([1, 2, 5, 6, 7, 16, 17, 31, 32, 48, 64, 65, 128, 129, 300], 3).tolist()
        (output, memory), (left, _), (right, _) = (
            scattered(rng, shape) for shape in ([rows, columns], [rows, depth], [depth, columns])
        )
        if 1 not in output.stride():
            continue  # An output is a temporary, which is dense.
        bias = scattered(rng, [[], [columns], [rows, 1], [rows, columns]][rng.integers(4)])[0].expand_as(output)
        if case % 7 == 0:
            left[-1, -1] = math.nan
        expected, relu = left.double() @ right.double() + bias, case % 3 == 0
        _Calls(matmul(output, left, right, bias, panel.fill_(math.nan), relu=relu))()
        assert_close(output.double(), expected.relu() if relu else expected, rtol=1e-5, atol=1e-4, equal_nan=True)
        assert_guards_hold(output, memory)


def test_compiled_kernels_compile_for_aarch64(monkeypatch):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(opt=1)
    except RuntimeError:
        pytest.skip("this llvmlite has no such target")

    def assembly(kernel):
        kernel.ir.ret_void()
        return machine.emit_assembly(binding.parse_assembly(str(kernel._module)))

    monkeypatch.setattr(llvm.Kernel, "finish", assembly)
    dense, strided, total = ((torch.float32, each) for each in ("contiguous", "strided", "broadcast"))
    assert "fmla" in _tiles.__wrapped__(2, "contiguous", True)
    assert "ret" in _transpose.__wrapped__()
    assert "fdiv" in _kernel.__wrapped__("tanh", (strided,), (dense,))
    assert "fadd" in _kernel.__wrapped__("accumulate_sum", (total,), (total, (torch.bool, "strided")))


def _lerped(a, b):
    torch._foreach_lerp_([a[0], a[1]], [b[1], b[0]], 0.1)
    return a


def _picked(a, b):
    return a.gather(1, b.detach().argmax(1, keepdim=True)) + b[:, :1]


DECOMPOSED = {
    "mean": lambda a, b: a.mean() + b.mean((0, -1), keepdim=True),
    "pow": lambda a, b: a**2 + b,
    "bmm": lambda a, b: a.bmm(b[0].T.expand(len(a), -1, -1)),
    "cat": lambda a, b: torch.cat([a, b[:, :1], a > 0, torch.empty(0)], -2),
    "stack": lambda a, b: torch.stack([a, b], -1),
    "slice_backward": lambda a, b: a[:, ::2] * b[:, -1:],
    "select_backward": lambda a, b: a[:, 0] * b[:, -1],
    **dict.fromkeys(["argmax", "gather", "scatter_add"], _picked),
    **dict.fromkeys(["_log_softmax", "_log_softmax_backward_data"], lambda a, b: (30 * a + b).log_softmax(1) / 30),
    **dict.fromkeys(
        ["mse_loss", "mse_loss_backward"],
        lambda a, b: sum(functional.mse_loss(a, b, reduction=each) for each in ("none", "mean", "sum")).tanh(),
    ),
    **dict.fromkeys(
        ["huber_loss", "huber_loss_backward"],
        lambda a, b: sum(functional.huber_loss(a, b, each, delta=0.7) for each in ("none", "mean")),
    ),
    "linalg_vector_norm": lambda a, b: a.norm(dim=1, keepdim=True) + b.norm(),
    "_foreach_norm": lambda a, b: torch._foreach_norm([a, b]),
    "_foreach_mul": lambda a, b: torch._foreach_mul([a, b], b[0, 0, 0]),
    "_foreach_lerp_": _lerped,
}


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_compiled_decomposition_matches_torch(rng, name):
    function = DECOMPOSED[name] if name == "bmm" or "foreach" in name else with_grads(DECOMPOSED[name])
    for shape in ([2, 1, 1], [3, 19, 5]):
        left = check(function, scattered(rng, shape)[0], scattered(rng, shape)[0])
        assert not [each for each in left if f".{name}." in each]


def _under(mode):
    def function(a, b, n):
        with mode():
            return a.T.reshape(-1).long(), functional.linear(a, b).T.contiguous()

    return function


def _accumulated(a, b, n):
    total = torch.tensor([1.0])
    total += a.sum()
    return total


def _read_before_relu(a, b, n):
    first, second = a @ b.T, b @ a.T
    before = second * 1
    third = a @ a.T
    return third[:2].relu_(), third, first.relu_(), before, second.relu_()


CORNERS = {
    "rounding": lambda a, b, n: [a.div(b, rounding_mode=each) for each in ("floor", "trunc", None)],
    "dtypes": lambda a, b, n: (a.sum(dtype=torch.int64), a.mean(dtype=torch.float64), (a > 0).sum(0, dtype=a.dtype)),
    "two results": lambda a, b, n: (*a.max(1), *a.min(0), a.max(), *a.sort(), *torch.var_mean(a)),
    "argmax": lambda a, b, n: (a.argmax(), a.log().argmax(1), a.floor().argmax(0), n.argmax(1), a[0, 0].argmax(0)),
    "large integers": lambda a, b, n: (n + 1, n.clone(), n == n + 1, n.sum(), n.amax(0), n % 7, torch.cat([n, n])),
    "integer state": lambda a, b, n: n.add_(1),
    "bits": lambda a, b, n: (n & 6, ~n, (a > 0) | n, torch.full_like(n, 2**40 + 1)),
    "booleans": lambda a, b, n: ((a > 9).amax(0), (a > 0) + (b > 0), ~(a > 0) & (b > 0) | (a > 1), (a > 0).sum()),
    "casts": lambda a, b, n: (a.long(), n.float(), n.bool(), (a > 0).long(), n / 3, n * a, n**2.0, a.double() * 2),
    "logic in place": lambda a, b, n: (a.logical_and_(b), b.clone().logical_or_(b), b.gt_(0)),
    "numbers first": lambda a, b, n: (2**a, 2 - a, 2 / a, torch.remainder(2, a.floor() + 0.5), a**3),
    "foreach": lambda a, b, n: (
        *torch._foreach_mul([a, b], [b, a]),
        *torch._foreach_mul([a, b], [2.0, 3.0]),
        *torch._foreach_norm([a, b], 1),
        *torch._foreach_lerp_([a], [b], [0.5]),
    ),
    "wide gather": lambda a, b, n: (a.gather(1, n[:2] % 3), a.scatter_add(1, n[:, :1] % 3, b), a[n[0] % 5]),
    "empty": lambda a, b, n: (a[:0] + 1, a[:0].sum(0), a[:0].mean(), a[:, :0] @ b[:, :0].T, a[:0] @ b.T, a[:0].neg_()),
    "no axes": lambda a, b, n: (a[0, 0].sum(0), a[0, 0].mean(), a[0, 0].log_softmax(0), a[0, 0].amax()),
    "addmm": lambda a, b, n: (a[:, :5].addmm(a, b.T), b[:, 0].addmm(a, b.T), a[:, :5].addmm(a, b.T, beta=2, alpha=3)),
    "out": lambda a, b, n: (
        torch.add(a, 1, out=b),
        aten.tanh_backward(a, a, grad_input=b),
        torch.mean(a, 0, out=b[0]),
    ),
    "expanded output": lambda a, b, n: a[:, :1].expand(5, 19).fill_(2),
    "overlap": lambda a, b, n: (a[:, :9].add_(a[:, 9:18]), b.mul_(b)),
    "view of a layer": lambda a, b, n: torch.cat([functional.linear(a, b).relu()] * 2).view(-1),
    "new tensor": _accumulated,
    "relu": _read_before_relu,
    "inference mode": _under(torch.inference_mode),
    "no grad": _under(torch.no_grad),
    "unsafe index": lambda a, b, n: aten._unsafe_index(a, [n[0] % 5]),
}


@pytest.mark.parametrize("name", CORNERS)
def test_compiled_corner_matches_torch(rng, name):
    check(CORNERS[name], torch.randn(5, 19), torch.randn(5, 19), torch.randint(2**40, [5, 19]))


def test_compiled_random_programs_reuse_memory_safely(rng):
    steps = [
        lambda a, b: a * b,
        lambda a, b: (a @ b / 4).relu_(),
        lambda a, b: a.T,
        lambda a, b: a.tanh_(),
        lambda a, b: a.add_(b.sum(0)),
        lambda a, b: a.cumsum(0) / 4,
        lambda a, b: torch.cat([a[:3], b[3:]]),
        lambda a, b: a[2].zero_().expand(9, 9) + b,
    ]
    for program in rng.integers(0, 1000, (12, 25, 3)):

        def run(*values, program=program):
            for step, first, second in program:
                values += (steps[step % len(steps)](values[first % len(values)], values[second % len(values)]),)
            return values[::5]

        check(run, torch.randn(9, 9), torch.randn(9, 9), rtol=1e-3, atol=1e-3)


class Trainer(nn.Module):
    def __init__(self, network, *, enabled=True, **options):
        super().__init__()
        self.network, self.options = network, {"amsgrad": False, "maximize": False} | options
        self.moments = [[torch.zeros_like(each) for each in network.parameters()] for _ in range(3)]
        self.steps = [torch.tensor(float(index)) for index, _ in enumerate(network.parameters())]
        self.update = Compiled(self._step, CPU, enabled=enabled)

    def _step(self, inputs):
        outputs, weights = self.network(inputs), list(self.network.parameters())
        loss = ((outputs[0] if isinstance(outputs, tuple) else outputs) - 1).square().mean()
        grads = [each.contiguous() for each in torch.autograd.grad(loss, weights)]
        moments = self.moments if self.options["amsgrad"] else [*self.moments[:2], []]
        rates = {"lr": 0.01, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-3}
        with torch.no_grad():
            torch._foreach_add_(self.steps, 1)
            torch._fused_adam_(weights, grads, *moments, self.steps, **rates, **self.options)
        return {"loss": loss}

    def tensors(self):
        return tensors_in(self.network.state_dict(), self.moments, self.steps)


NETWORKS = {
    "mlp": lambda: nn.Sequential(nn.Linear(6, 21), nn.ReLU(inplace=True), nn.Linear(21, 1)),
    "lstm": lambda: nn.LSTM(6, 5, 2),
    "gru": lambda: nn.GRU(6, 5, batch_first=True),
    "attention": lambda: nn.TransformerEncoderLayer(6, 2, 9, dropout=0, batch_first=True),
    "layer norm": lambda: nn.Sequential(nn.Linear(6, 7), nn.LayerNorm(7, bias=False), nn.GELU()),
    "batch norm": lambda: nn.Sequential(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.Softmax(-1)),
}


@pytest.fixture
def batches(rng):
    return rng.standard_normal((3, 7, 3, 6), np.float32)


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in NETWORKS), ("mlp", {"amsgrad": True}), ("mlp", {"maximize": True})]
)
def test_compiled_updates_match_torch_and_tracing_changes_nothing(batches, name, options):
    network = NETWORKS[name]()
    ours, eager = (Trainer(copy.deepcopy(network), enabled=each, **options) for each in (True, False))
    ours.update._trace((batches[0],))
    assert_close(ours.tensors(), eager.tensors(), rtol=0, atol=0)
    for batch in batches:
        assert_close(ours.update(batch), eager.update(batch))
    assert_close(ours.tensors(), eager.tensors())


def _saved_and_loaded(trainer):
    torch.save(trainer, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved_and_loaded])
def test_compiled_copy_resumes_with_the_same_bits_whatever_its_memory_holds(batches, duplicate):
    trainer = Trainer(NETWORKS["lstm"]())
    trainer.update(batches[0])
    twin = duplicate(trainer)
    (graph,) = trainer.update._graphs.values()
    lasting = {tensor.untyped_storage() for tensor in graph._state}
    for batch in batches:
        for tensor in tensors_in(graph._panel, [each.outputs for each in graph.operations]):
            if tensor.untyped_storage() not in lasting:
                tensor.untyped_storage().fill_(255)  # NaN
        assert torch.equal(trainer.update(batch)["loss"], twin.update(batch)["loss"])
    assert_close(trainer.tensors(), twin.tensors(), rtol=0, atol=0)


@pytest.mark.parametrize("move", [nn.Module.share_memory, lambda network: network.double().float()])
def test_compiled_follows_weights_to_other_memory(batches, move):
    ours = Trainer(NETWORKS["mlp"]())
    twin = copy.deepcopy(ours)
    for batch in batches:
        ours.update(batch), twin.update(batch)
        move(ours.network)
    assert_close(ours.tensors(), twin.tensors(), rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_ignores_the_callers_grad_mode(batches, mode):
    ours = Trainer(NETWORKS["layer norm"]())
    twin = copy.deepcopy(ours)
    with mode():
        ours.update(batches[0]), ours.update(batches[1])
    twin.update(batches[0]), twin.update(batches[1])
    assert_close(ours.update(batches[2]), twin.update(batches[2]), rtol=0, atol=0)


def test_compiled_keeps_arguments_and_earlier_results():
    compiled, array = compile_(lambda x: x.add_(1)), np.zeros((2, 3), np.float32)[:, ::-1]
    first, second = compiled(array)[0], compiled(array + 5)[0]
    assert (array.max(), first.max(), second.min()) == (0, 1, 6)


def test_compiled_traces_again_for_another_dtype_shape_or_argument():
    compiled = compile_(lambda x, factor: x * factor)
    for array in (np.ones(2, np.int64), np.full(2, 0.5, np.float32), np.ones(2, bool), np.ones(3), np.ones(())):
        for factor in (1, 1.0, True, 2):
            assert_close(compiled(array, factor)[0], torch.from_numpy(array) * factor)


def test_compiled_serves_several_threads(rng):
    layer, arrays = nn.Linear(200, 200), list(rng.standard_normal((40, 200, 200), np.float32))
    compiled = compile_(lambda x: layer(x).tanh())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, arrays))
    assert all(torch.equal(result[0], compiled(array)[0]) for result, array in zip(results, arrays, strict=True))
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x[0].item(),
        lambda x: x * x.tolist()[0],
        lambda x: x * np.asarray(x)[0],
        lambda x: x * torch.equal(x, x),
        lambda x: x[x > 0],
        torch.nonzero,
        torch.randn_like,
        functional.dropout,
    ],
)
def test_compiled_refuses_what_a_replay_would_get_wrong(function):
    with pytest.raises(TypeError, match="cannot call"):
        compile_(function)(np.ones(3, np.float32))


@pytest.mark.parametrize(
    "settings",
    [
        *({"learning_scheme": name} for name in ("DQN", "DDPG", "TD3", "RDDPG", "SAC", "IPPO")),
        {"learning_scheme": "QMIX", "continuous_actions": False},
        {"learning_scheme": "DDQN", "gsp": True, "pooling": True, "huber": True},
        {"learning_scheme": "SAC", "continuous_actions": False},
        {"learning_scheme": "MAPPO", "continuous_actions": True, "use_lstm": True},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_compiled_learners_leave_only_integers_to_torch(small, transport, monkeypatch, settings):
    used, trace = [], Compiled._trace
    monkeypatch.setattr(Compiled, "_trace", lambda self, arguments: used.append(self) or trace(self, arguments))
    config = ActorConfig(**small, **settings, max_grad_norm=1, rollout_length=6)
    environment = transport(config.continuous)
    TrainingLoop(Actor(config, environment.spec), environment).run(60)
    assert any(each.action == "adam" for graph in used[-1]._graphs.values() for each in graph.operations)
    left = [each for compiled in used for each in left_to_torch(compiled)]
    assert not [each.action for each in left if any(map(torch.is_floating_point, tensors_in(each.inputs)))]
    assert len(left) <= {"RDDPG": 6, "DDQN": 3}.get(config.learning_scheme, 0)  # They count steps and sensors.


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def bits_of_an_update():
    torch.manual_seed(0)
    trainer = Trainer(NETWORKS["attention"]())
    trainer.update(torch.randn(7, 3, 6).numpy())
    return b"".join(each.numpy().tobytes() for each in trainer.tensors()).hex()


def test_compiled_gives_the_same_bits_in_another_process_and_imports_no_compiler_of_torchs():
    code = f"""
import runpy, sys, torch
torch.set_num_threads({torch.get_num_threads()})
print(runpy.run_path({__file__!r})["bits_of_an_update"](), *{{"sympy", "torch._dynamo"}} & set(sys.modules))
"""
    assert run_python(code).split() == [bits_of_an_update()]


@pytest.mark.skipif(llvm.LANES == 8, reason="the other tests run this form")
def test_compiled_form_for_avx2_passes_the_same_tests():
    run_python(f"""
import os, pytest
from llvmlite import binding
binding.get_host_cpu_name = lambda: "haswell"
binding.get_host_cpu_features = lambda: binding.FeatureMap(avx2=True, fma=True)
from gsp_agents.compiled.llvm import LANES
assert LANES == 8
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
raise SystemExit(pytest.main([{__file__!r}, "-q", "--noconftest", "-k", "compiled_kernel"]))
""")
