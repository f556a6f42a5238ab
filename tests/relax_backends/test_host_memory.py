"""A save's copy is made only where host memory has room for it, and stays as it was while training goes on."""

from types import SimpleNamespace

import pytest
import torch

from relax_backends import Policy, TorchTrainer, TrainerConfig, hardware, host_memory
from relax_backends.hardware import GIB
from relax_backends.memory import MemoryEstimate
from relax_backends.moving_reference import WeightCopy
from relax_backends.trainer.checkpoint import Checkpoint
from trainer_ranks import Likelihood, host_as_accelerator, saved_weights


@pytest.mark.parametrize(("free", "ranks", "spare"), [(9, 1, 5), (9, 2, 1), (3.5, 1, 0)])
def test_spare_host_memory_leaves_room_for_the_next_step_and_the_other_ranks(monkeypatch, free, ranks, spare):
    monkeypatch.setattr(host_memory, "total_memory", lambda _: 10 * GIB)
    monkeypatch.setattr(host_memory, "available_host_memory", lambda: free * GIB)
    estimate = MemoryEstimate(resident=0, gradients=GIB, activations=2 * GIB)
    assert host_memory.spare_host_memory(SimpleNamespace(), torch.device("cpu"), estimate, ranks) == spare * GIB


def test_available_host_memory_is_within_a_containers_limit_without_its_cached_files(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.stat").write_text("anon 300\nfile 650\nshmem 50\n")
    monkeypatch.setattr(hardware, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    assert hardware.available_host_memory() == 650


@pytest.mark.parametrize("asleep", [False, True])
def test_snapshot_on_the_host_is_what_save_wrote_at_its_step(spec_of, sample_of, tmp_path, asleep):
    samples, trainer = (
        [sample_of([5, 6], [7, 8, 9])],
        TorchTrainer(Policy(spec_of(), trainable=True), TrainerConfig(lr=0.1)),
    )
    reference = WeightCopy(trainer)
    trainer.step(samples, Likelihood())
    for tensor in trainer._policy.tensors():
        tensor.data = tensor.data.clone()  # Memory that is mapped from a file cannot be offloaded.
    for part in (trainer, reference):
        if asleep:
            with host_as_accelerator():
                part.sleep()
        part.save(tmp_path / "at once")
    snapshots = [part.snapshot().on_host() for part in (trainer, reference)]
    trainer.wake()
    reference.wake()
    reference.log_probs(samples, 1.0)
    trainer.step(samples, Likelihood())
    reference.update()
    for snapshot in snapshots:
        snapshot.write(tmp_path / "later")
    for folder in (".", "reference"):
        late, early = (tmp_path / name / folder for name in ("later", "at once"))
        torch.testing.assert_close(saved_weights(late), saved_weights(early), atol=0, rtol=0)
        assert Checkpoint(late)._checksums == Checkpoint(early)._checksums
