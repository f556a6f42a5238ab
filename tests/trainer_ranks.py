"""Trainers of several ranks in long-lived worker processes, behind the interface of one trainer."""

import atexit
import ctypes
import gc
import itertools
import multiprocessing
import os
import shutil
import tempfile
import traceback
from datetime import timedelta
from functools import cache
from pathlib import Path
from signal import SIGCONT, SIGSTOP
from typing import ClassVar
from unittest.mock import patch

import cloudpickle
import numpy as np
import torch
from torch import distributed

from relax_backends import ShardedTrainer
from relax_backends.megatron.config import MegatronConfig
from relax_backends.model import spec as model_spec
from relax_backends.registry import TRAIN_BACKENDS
from relax_backends.trainer import offload
from relax_backends.trainer.checkpoint import Checkpoint

TIMEOUT = 300
_IDLE_LAYOUTS = 4
_KEYS = itertools.count()
_MODEL_MODULES = [
    f"transformers.models.{family}.modeling_{family}"
    for family in ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_omni_moe", "idefics3")
]


class Likelihood:
    """A loss. It lives here because the workers cannot import test modules."""

    temperature = 0.8

    def __init__(self, scale=1.0):
        self.scale = scale

    def __call__(self, samples, log_probs, entropy):
        return -self.scale * log_probs.sum(), {"entropy": entropy.detach().sum()}


class Workers:
    def __init__(self, count, backend, *preload):
        self.closed = False
        self._folder = Path(tempfile.mkdtemp())
        # The fork server does the slow imports once, for the workers of every group.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, *_MODEL_MODULES, *preload])
        self._pipes, self._processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._folder, rank, count, backend), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        atexit.register(self.close)

    def each(self, function):
        """What `function(trainers)` returns or raises on each rank, where `trainers` is a dict that lasts."""
        try:
            for pipe in self._pipes:
                pipe.send_bytes(cloudpickle.dumps(function))
            if not all(pipe.poll(TIMEOUT) for pipe in self._pipes):
                raise TimeoutError("a rank did not answer")
            return [cloudpickle.loads(pipe.recv_bytes()) for pipe in self._pipes]
        except BaseException:
            self.close()
            workers.cache_clear()
            raise

    def signal(self, number):
        for process in filter(lambda process: process.is_alive(), self._processes):
            os.kill(process.pid, number)

    def close(self):
        self.closed = True
        for process in self._processes:
            process.kill()
            process.join()
        shutil.rmtree(self._folder, ignore_errors=True)


workers = cache(Workers)


class RankedTrainer:
    """Makes each call on all ranks, and checks that they agree."""

    def __init__(self, spec, config, total_updates=1, *, ranks=2, plain=False):
        self._workers = workers(ranks, "gloo" if spec.device.type == "cpu" else "nccl")
        self._key = key = next(_KEYS)

        def build(trainers):
            with patch.dict(model_spec.FAMILIES, clear=plain):
                trainers[key] = ShardedTrainer(spec, config, total_updates)

        _agreed(self._workers.each(build))

    def each(self, function):
        key = self._key
        return self._workers.each(lambda trainers: function(trainers[key]))

    def call(self, function):
        return _agreed(self.each(function))

    def weights(self):
        return self.call(lambda trainer: {name: whole(shard) for name, shard in trainer.weights()}).items()

    def __getattr__(self, method):
        return lambda *args: self.call(lambda trainer: getattr(trainer, method)(*args))


class RankedForward(RankedTrainer):
    """A frozen model under FSDP2."""

    def __init__(self, spec, config, *, ranks=2):
        self._workers = workers(ranks, "gloo" if spec.device.type == "cpu" else "nccl")
        self._key = key = next(_KEYS)

        def build(trainers):
            trainers[key] = TRAIN_BACKENDS["torch"].open_frozen(config, spec)

        _agreed(self._workers.each(build))

    def by_share(self, method, shares, *args):
        """Each rank's result for its own share of samples."""
        results = self.each(lambda model: getattr(model, method)(shares[distributed.get_rank()], *args))
        if any(isinstance(result, Exception) for result in results):
            _agreed(results)
        return results


class RankedMegatron(RankedTrainer):
    """A `MegatronTrainer` under `layout`, which holds fields of `MegatronConfig`. `frozen` gives a `MegatronForward`.

    Megatron has one layout a process, so each layout has its own workers. Building one suspends those of all other
    layouts: each of Megatron's many gloo groups keeps a polling thread, so idle workers would starve the busy ones.
    """

    _pools: ClassVar = {}

    def __init__(self, spec, config, total_updates=1, *, ranks=2, frozen=False, **layout):
        from relax_backends.megatron.forward import MegatronForward
        from relax_backends.megatron.process_groups import parallel_sizes
        from relax_backends.megatron.trainer import MegatronTrainer

        megatron = MegatronConfig(train_backend="megatron", **layout)
        backend = "gloo" if spec.device.type == "cpu" else "nccl"
        wanted, pools = (ranks, backend, *parallel_sizes(megatron).values()), RankedMegatron._pools
        self._workers = pools.pop(wanted, None)
        for other in pools.values():
            other.signal(SIGSTOP)
        if len(pools) > _IDLE_LAYOUTS:
            pools.pop(next(iter(pools))).close()
        if self._workers is None or self._workers.closed:
            # TransformerEngine starts CUDA when it is imported, which a fork would not survive.
            preload = [] if torch.cuda.is_available() else [MegatronTrainer.__module__]
            self._workers = Workers(ranks, backend, *preload)
        pools[wanted] = self._workers
        self._workers.signal(SIGCONT)
        self._key = key = next(_KEYS)

        def build(trainers):
            arguments = (spec, config, megatron)
            trainers[key] = MegatronForward(*arguments) if frozen else MegatronTrainer(*arguments, total_updates)

        _agreed(self._workers.each(build))

    def weights(self):
        return self.call(lambda trainer: {name: tensor.cpu() for name, tensor in trainer.weights()}).items()

    def gradient(self, samples, loss):
        """The whole gradient under Hugging Face names, and the loss with its diagnostics."""

        def gathered(trainer):
            totals = {name: float(total) for name, total in trainer.backward(samples, loss).items()}
            return gradient_blocks(trainer), totals

        results = self.each(gathered)
        totals = _agreed([result if isinstance(result, Exception) else result[1] for result in results])
        return joined_blocks([blocks for blocks, _ in results]), totals


def gradient_blocks(trainer):
    """The shapes of a Megatron trainer's whole gradient, and each block of it that this rank has."""
    optimizer = trainer._optimizer
    blocks = [
        (shard.name, shard.index, shard.within(optimizer.gradient(master)).cpu().clone())
        for master, shards in optimizer.masters.items()
        for shard in shards
    ]
    return trainer._model.shapes, blocks


def joined_blocks(by_rank):
    """A block that no rank has stays NaN."""
    joined = {name: torch.full(shape, torch.nan) for name, shape in by_rank[0][0].items()}
    for name, index, block in itertools.chain.from_iterable(blocks for _, blocks in by_rank):
        joined[name][index] = block
    return joined


def saved_weights(directory):
    return dict(Checkpoint(directory).weights())


def whole(shard):
    return shard.full_tensor().cpu()


def gradient(trainer, samples, loss):
    """The gradient of this process's rows, and the loss with its diagnostics. The trainer is left as it was."""
    totals = {name: float(total) for name, total in trainer.backward(samples, loss).items()}
    rows = {
        name: (torch.zeros_like(master) if master.grad is None else master.grad).cpu().clone()
        for name, master in trainer._policy.masters.items()
    }
    trainer._optimizer.zero_grad()
    return rows, totals


def host_as_accelerator():
    """While this is entered, `sleep` moves CPU tensors as it would a GPU's."""
    return patch.object(offload, "on_accelerator", lambda _: True)


def _agreed(results):
    first, *others = results
    if errors := [result for result in results if isinstance(result, Exception)]:
        assert [repr(result) for result in others] == [repr(first)] * len(others), results
        raise errors[0]
    for other in others:
        np.testing.assert_equal(_plain(other), _plain(first))
    return first


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.float().numpy() if isinstance(value, torch.Tensor) else value


def _serve(pipe, folder, rank, count, backend):
    gc.freeze()  # Otherwise each full collection would scan, and so copy, all that the fork server imported.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if backend == "nccl":
        # TransformerEngine would multiply float32 matrices in TF32.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        torch.cuda.set_device(rank)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    distributed.init_process_group(
        backend, (folder / "rendezvous").as_uri(), timedelta(seconds=TIMEOUT / 2), world_size=count, rank=rank
    )
    trainers = {}
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            result = cloudpickle.loads(request)(trainers)
        except Exception as error:
            error.add_note(traceback.format_exc())
            result = error
        pipe.send_bytes(cloudpickle.dumps(result))


def peak_growth(work):
    """What `work` returns, and the most that it added to this process's resident memory, mapped files included."""

    def resident(kind):
        return 1024 * int(Path("/proc/self/status").read_text().partition(f"{kind}:")[2].split()[0])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise the work would reuse freed memory unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    return work(), resident("VmHWM") - before
