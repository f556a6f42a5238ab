import pytest
import torch

from relax_backends.trainer.checkpoint import TrainerState, check_whole, verify_checksums, write_shard
from relax_core import InputError, RunError

STATE = TrainerState(weights={"w": torch.ones(2, 2)}, optimizer={"w/exp_avg": torch.ones(2, 2)}, updates=1)


@pytest.mark.parametrize("elsewhere", ["rank 0", "rank 1", "critic"])
def test_checkpoint_is_whole_only_once_every_process_has_written_to_it(tmp_path, elsewhere):
    saves = {
        "rank 0": (tmp_path, STATE, 0, 2),
        "rank 1": (tmp_path, STATE, 1, 2),
        "critic": (tmp_path / "critic", STATE),
    }
    late = saves.pop(elsewhere)
    for arguments in saves.values():
        write_shard(*arguments)
    with pytest.raises(RunError, match=r"lacks .* all share"):
        check_whole(tmp_path, critic=True)
    write_shard(*late)
    check_whole(tmp_path, critic=True)


def test_checkpoint_checksums_cover_the_critic(tmp_path):
    for folder in (tmp_path, tmp_path / "critic"):
        write_shard(folder, STATE)
    verify_checksums(tmp_path)
    file = tmp_path / "critic/optimizer.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    with pytest.raises(InputError, match=r"optimizer\.safetensors .*critic"):
        verify_checksums(tmp_path)
